// What attend.cu passes to merge.cu.
#pragma once

// The teams that hold parts of a token's result. With a count of 1 the result is already written.
struct alignas(8) Route { int first, count; };

// Where a running maximum starts: minus infinity less itself would be NaN.
constexpr float LOWEST = -3.4e38f;
