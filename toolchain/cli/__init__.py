"""The tc command. `commands/` parse arguments and call a tool, and `render/` prints its result."""
