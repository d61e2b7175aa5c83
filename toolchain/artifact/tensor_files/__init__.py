"""Files of tensors: examples inside an artifact, and the inputs and outputs of `tc run`."""
