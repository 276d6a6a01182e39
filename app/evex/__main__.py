from evex.cli import main

main()
