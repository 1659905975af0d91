from gradtool.cli.main import main

main()
