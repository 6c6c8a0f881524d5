#pragma once

#include <cstdint>

#include "formats.h"

namespace localspec {

// Writes one row, as a GGUF file stores it, into lane `lane` of a stripe of `stripe_rows` rows.
void repack_row(Format format, const uint8_t *row, int spans, Stripe stripe, int stripe_rows, int lane);

}  // namespace localspec
