#pragma once

#include "formats/floats.h"
#include "formats/fp4.h"
#include "formats/fp8.h"
#include "formats/int4.h"
#include "formats/iq4_nl.h"
#include "formats/iq4_xs.h"
#include "formats/mxfp4.h"
#include "formats/nf4.h"
#include "formats/nvfp4.h"
#include "formats/q2_k.h"
#include "formats/q3_k.h"
#include "formats/q4_0.h"
#include "formats/q4_1.h"
#include "formats/q4_k.h"
#include "formats/q5_0.h"
#include "formats/q5_1.h"
#include "formats/q5_k.h"
#include "formats/q6_k.h"
#include "formats/q8_0.h"

// Every table of encodings and of their kernels is made from this list. It starts in DType's order.
// clang-format off
#define OVERSPILL_FORMATS(X) \
  X(F32) X(Bf16) X(F16) \
  X(Q8) X(Q51) X(Q50) X(Q41) X(Q40) X(Q6K) X(Q5K) X(Q4K) X(Q3K) X(Q2K) X(Iq4Nl) X(Iq4Xs) \
  X(Mxfp4) X(Mxfp4Pairs) \
  X(Fp8) X(Nf4) X(Fp4) X(Int4) X(Nvfp4)
// clang-format on
