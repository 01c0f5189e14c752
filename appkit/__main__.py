from appkit.cli import main

main(prog_name="appkit")
