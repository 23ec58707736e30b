#pragma once

#include <string>
#include <vector>

#include "trace/recorder.h"

namespace overspill {

// The spans as Chrome trace-event JSON, which Perfetto opens.
std::string timeline_json(std::vector<Span> spans);

}  // namespace overspill
