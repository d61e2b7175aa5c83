"""The tc command: one thin module per subcommand."""
