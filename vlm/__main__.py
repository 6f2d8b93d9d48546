from vlm.cli import main

main()
