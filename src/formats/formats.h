#pragma once

#include "formats/floats.h"
#include "formats/mxfp4.h"
#include "formats/q4_k.h"
#include "formats/q6_k.h"
#include "formats/q8_0.h"

// Every table of encodings and of their kernels is made from this list. It starts in DType's order.
#define OVERSPILL_FORMATS(X) X(F32) X(Bf16) X(F16) X(Q8) X(Q6K) X(Q4K) X(Mxfp4) X(Mxfp4Pairs)
