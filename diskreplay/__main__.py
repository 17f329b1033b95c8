from diskreplay.cli import main

main()
