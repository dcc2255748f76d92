from pathways_plugin.cli.main import main

main()
