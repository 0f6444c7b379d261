"""The router's process. Its arguments come on standard input, since one of them is a key."""

import json
import sys

if __name__ == "__main__":
    from smg.launch_router import launch_router, parse_router_args

    launch_router(parse_router_args(json.load(sys.stdin)))
