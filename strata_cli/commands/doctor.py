import typer

from strata_cli.commands.flags import ModelArgument


def doctor(model: ModelArgument = None) -> None:
    """Show what was built, what will be used, and how to fix what is missing."""
    from strata_cli.base.text import printable
    from strata_cli.commands.diagnosis import diagnose

    findings = list(diagnose(model))
    for finding in findings:
        print(printable(f"{finding.topic + ':':<14}{finding.fact}".replace("\n", "\n" + " " * 14)))
        if finding.fix:
            print(printable(f"{'  fix:':<14}{finding.fix}"))
    raise typer.Exit(any(finding.broken for finding in findings))
