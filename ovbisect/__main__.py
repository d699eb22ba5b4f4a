from ovbisect.cli import main

main()
