"""The three intermediate representations: tensor graph, loop kernels and launch plan."""
