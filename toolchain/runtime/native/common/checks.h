// Checks of a call's tensors and sizes, and the wording of what fails.
#pragma once
#include "common/program.h"

namespace tc {

int64_t element_bytes(tc_dtype dtype);

// From the first element to the end of the last.
int64_t span_bytes(const tc_tensor& tensor);

// How many of the first inputs and outputs a call must have.
int required_inputs();
int required_outputs();

bool check_output_count(int count, tc_error* error);

// Checks counts, dtypes, ranks and sizes, and sets the bound symbols.
bool check_shapes(const tc_tensor* inputs, int input_count, int64_t* symbols, tc_error* error);

// Compares the caller's memory with the layouts that the model needs.
bool check_memory(const tc_tensor* inputs, const tc_tensor* input_layouts, const tc_tensor* outputs,
                  const tc_tensor* output_layouts, tc_error* error);

// Checks a symbol that was just read from the data against its range.
bool check_read_size(Run& run, int symbol, const char* node);

}  // namespace tc
