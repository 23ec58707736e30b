#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "engine/booking.h"
#include "split/server.h"
#include "store/extent.h"

namespace overspill {

class Decoder;
class PoolCore;
class Permit;
struct Member;
struct Parameter;

// A model's split passes. In these the host's cores multiply by the weights that live in RAM, so
// blocks do not fetch them.
class Splitter {
 public:
  Splitter(PoolCore& pool, Member& member, const Decoder& decoder)
      : pool_(pool), member_(member), decoder_(decoder) {}
  Splitter(const Splitter&) = delete;
  Splitter& operator=(const Splitter&) = delete;
  ~Splitter();

  // Makes this thread's work on `stream` a split pass, if the model does not fit on its GPU.
  // No other thread moves weights until `end`. If this thread moves or writes any, the
  // pass stops being split.
  bool begin(Stream stream);
  // Waits for the stream. Throws if any of the pass's products failed.
  void end();
  // Lets the caller go on while the GPU finishes the pass. It must still call `end`, before it
  // relies on the results or begins another. A pass that may read the disk ends here.
  void leave();
  // Whether the GPU is still finishing a pass that this thread left, and nothing in it has failed.
  [[nodiscard]] bool is_finishing() const;
  // Then this begins the next pass as part of that one, without waiting for it. Returns false if
  // the caller must `end` and `begin` instead, which now and then gives other threads their turn.
  bool resume(Stream stream);
  // For the rest of the model, within its permit. Until such a pass has stopped, nothing can move.
  void stop_if_left(Permit& permit);
  [[nodiscard]] bool is_splitting(Stream stream) const;

  // Whether `multiply` takes a product with this weight, a matrix or a stack of experts, now.
  [[nodiscard]] bool takes(ParameterId id, const MatrixForm& form, std::size_t pairs,
                           DType dtype) const;
  // It only launches kernels. If they are captured, they can run in any split pass of this model
  // until the pool is arranged again.
  void multiply(ParameterId id, const SplitProduct& product, Stream stream);
  // The same two for a table with a pack. See SplitServer::queue_neurons.
  [[nodiscard]] bool takes_neurons(std::size_t table, std::size_t tokens) const;
  void apply_neurons(std::size_t table, std::size_t tokens, float* operands, double* totals,
                     Stream stream);
  // Queues copies of rows to `to`, end to end. That and `rows` are on the GPU. Returns false, with
  // nothing done, unless the pass is split and the table lives in RAM. A missing row fails the
  // pass.
  bool look_up(ParameterId id, std::size_t row_bytes, const std::int64_t* rows, std::size_t count,
               void* to);

 private:
  // A matrix in RAM, or one part of a table's experts.
  struct Source {
    const std::byte* matrix = nullptr;
    std::size_t table = 0;
    std::size_t part = 0;
    std::size_t bytes = 0;  // Of one matrix.
    std::size_t most_pairs = 0;
  };

  struct Stopped {
    Stream stream = 0;
    std::exception_ptr error;
    std::size_t timeouts = 0;  // The server's, when it stopped.
  };

  [[nodiscard]] bool is_own() const;
  [[nodiscard]] bool is_left_sound(Permit& permit) const;
  [[nodiscard]] bool spills() const;
  bool find_sources(std::vector<SplitServer::Table>& tables);
  void find_experts(std::size_t index, bool stages_weights, SplitServer::Table& found);
  void find_neurons(bool stages_weights, std::vector<SplitServer::Table>& tables);
  [[nodiscard]] bool fits_neurons(std::size_t table, std::size_t tokens) const;
  void find_routers(std::vector<SplitServer::Table>& tables) const;
  [[nodiscard]] const Source* source_for(ParameterId id, const MatrixForm& form, std::size_t pairs,
                                         DType dtype) const;
  void borrow_window(SplitServer& server);
  void return_window(SplitServer& server, std::optional<Stream> after);
  void stop(Permit& permit);
  void conclude(Permit& permit, SplitServer& server, std::exception_ptr error);

  PoolCore& pool_;
  Member& member_;
  const Decoder& decoder_;
  std::thread::id thread_;  // Whose pass is split now.
  Stream stream_ = 0;
  bool reads_disk_ = false;
  std::size_t times_resumed_ = 0;
  std::shared_ptr<Splitter*> left_;  // Lives while a pass that was left has yet to stop.
  std::optional<Booking> booking_;
  std::map<ParameterId, Source> sources_;
  std::vector<const PackedNeurons*> packs_;  // By table. Null unless the server takes it.
  std::vector<ExtentId> borrowed_;           // Leased in the window.
  // Passes that are no longer split, until their threads end them. Another may begin meanwhile.
  std::map<std::thread::id, Stopped> stopped_;
};

}  // namespace overspill
