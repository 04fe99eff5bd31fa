from strata_cli.commands.main import main

main()
