from keyrun.cli.main import main

main()
