from actcache.cli import main

main(prog_name="actcache")
