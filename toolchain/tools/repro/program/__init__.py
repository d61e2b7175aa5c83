"""The files that `tc repro` copies into a folder. They import only each other, and nothing else of tc."""
