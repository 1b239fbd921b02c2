from vulkite.cli import main

main()
