// Checks of a call's tensors and sizes, and the wording of what fails.
#pragma once
#include "common/program.h"

namespace tc {

int64_t element_bytes(tc_dtype dtype);

// From the first element to the end of the last.
int64_t span_bytes(const tc_tensor& tensor);

// How many of the first inputs and outputs a call must have.
int required_inputs(const Function& function);
int required_outputs(const Function& function);

bool check_output_count(const Function& function, int count, tc_error* error);

// Checks counts, dtypes, ranks and sizes, and sets the bound symbols.
bool check_shapes(const Function& function, const tc_tensor* inputs, int input_count, int64_t* symbols,
                  tc_error* error);

// Compares the caller's memory with the layouts that the model needs.
bool check_memory(const Function& function, const tc_tensor* inputs, const tc_tensor* input_layouts,
                  const tc_tensor* outputs, const tc_tensor* output_layouts, tc_error* error);

// The position of the port of that name, or -1.
int find_port(const tc_port* ports, int count, const char* name);

// Checks that each tensor has the name, the dtype and the shape of a port, and reports all that do not.
bool check_named_tensors(const char* role, const tc_port* ports, int port_count, const tc_named_tensor* tensors,
                         int count, tc_error* error);

// Checks a symbol that was just read from the data against its range.
bool check_read_size(Run& run, int symbol, const char* node);

}  // namespace tc
