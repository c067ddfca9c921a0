from roundpen.cli import main

main()
