#include "trace/timeline.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <locale>
#include <sstream>

namespace overspill {
namespace {

constexpr std::array<const char*, kLaneCount> kLaneNames{
    "compute",   "stall",      "to_device", "from_device",
    "disk_read", "disk_write", "update",    "host_products"};

std::string json_string(const std::string& text) {
  std::string result = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') result += '\\';
    result += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
  }
  return result + '"';
}

// Perfetto drops spans that overlap on one row without nesting, so each takes a free row.
std::size_t take_row(std::vector<double>& row_ends, const Span& span) {
  auto row = std::ranges::find_if(row_ends, [&](double end) { return end <= span.start; });
  if (row == row_ends.end()) row = row_ends.insert(row, 0);
  *row = span.end;
  return row - row_ends.begin();
}

}  // namespace

std::string timeline_json(std::vector<Span> spans) {
  std::ranges::sort(spans, {}, &Span::start);
  const double origin = spans.empty() ? 0 : spans.front().start;
  const auto microseconds = [origin](double time) { return std::llround((time - origin) * 1e6); };

  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << R"({"displayTimeUnit":"ms","traceEvents":[)";
  for (std::size_t lane = 0; lane < kLaneCount; ++lane) {
    out << (lane > 0 ? ",\n" : "\n") << R"({"ph":"M","name":"process_name","pid":)" << lane + 1
        << R"(,"args":{"name":")" << kLaneNames[lane] << "\"}}";
  }
  std::array<std::vector<double>, kLaneCount> row_ends;
  for (const Span& span : spans) {
    const auto lane = static_cast<std::size_t>(span.lane);
    out << ",\n"
        << R"({"ph":"X","name":)" << json_string(span.name) << R"(,"cat":")" << kLaneNames[lane]
        << R"(","pid":)" << lane + 1 << R"(,"tid":)"
        << (lane + 1) * 10000 + take_row(row_ends[lane], span) << R"(,"ts":)"
        << microseconds(span.start) << R"(,"dur":)"
        << microseconds(span.end) - microseconds(span.start) << R"(,"args":{"bytes":)" << span.bytes
        << "}}";
  }
  out << "\n]}\n";
  return out.str();
}

}  // namespace overspill
