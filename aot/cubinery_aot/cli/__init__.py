"""The `cubinery` command.

A deployment has click and none of the extras, so each command imports what else it needs when it runs.
"""

from __future__ import annotations

from typing import Any

import click

from cubinery.errors import Error
from cubinery_aot.bench.command import bench
from cubinery_aot.cli import listing, making
from cubinery_aot.cli.doctor import doctor
from cubinery_aot.errors import ManifestError
from cubinery_aot.export_c.command import export_c
from cubinery_aot.report.command import report
from cubinery_aot.trace.command import trace
from cubinery_aot.tune.command import tune
from cubinery_aot.verify.command import verify

#: The extra that installs each optional module.
_EXTRAS = {
    **dict.fromkeys(("yaml", "jinja2", "rich", "packaging", "cutlass", "elftools"), "build"),
    **dict.fromkeys(("dask", "distributed"), "dask"),
    "torch": "torch",
}


class _BadManifest(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ManifestError as error:
            raise _BadManifest(str(error)) from error
        except BrokenPipeError:
            raise  # click ends quietly, as `cubinery list | head` needs.
        except (Error, OSError) as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            module = (error.name or "").partition(".")[0]
            if module not in _EXTRAS:
                raise
            raise click.ClickException(
                f"`cubinery {ctx.invoked_subcommand}` needs the module {module}. "
                f"Install cubinery with its extra: cubinery[{_EXTRAS[module]}]."
            ) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cubinery")
def main() -> None:
    """Compile GEMM kernels ahead of time, and inspect, package and test the result.

    Exit status: 0 fine, 1 the work failed, 2 bad usage or a bad manifest.
    """


_MAKING = (making.check, making.schema, making.build, making.merge, making.wheel, making.prune)
for command in (*_MAKING, listing.list_kernels, listing.show, doctor, report, trace, export_c, verify, tune, bench):
    main.add_command(command)
