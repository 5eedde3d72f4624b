"""Calling the commands."""

import json

from typer.testing import CliRunner

from treadle.cli.main import app


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON.")


class Commands:
    def __call__(self, *arguments, status=0):
        """Run a command in this process, and check its exit status."""
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout, parse_constant=_refuse)
