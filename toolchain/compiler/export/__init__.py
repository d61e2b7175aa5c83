"""From a module to an `ExportedProgram`, with checks for what `torch.export` loses silently."""
