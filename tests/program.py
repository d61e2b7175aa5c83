"""The `tc` program, for tests."""

import json

from click.testing import CliRunner

from tests.schemas import validate
from toolchain.cli.main import main


class Tc:
    """Runs the program in this process."""

    def __call__(self, *arguments, status=0, env=None):
        env = {"COLUMNS": None, **(env or {})}  # a parallel worker inherits a width, which would wrap the rows
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output and "bug in tc" not in result.output, result.output
        return result

    def json(self, *arguments, **options):
        """Every document is held against its command's schema."""
        return validate(arguments[0], json.loads(self(*arguments, "--json", **options).stdout))
