"""A ProxyCommand that carries a connection to a server, counts its bytes, and breaks once.

    failing_link.py STEM SENT RECEIVED SERVER...

The first connection breaks when SENT bytes have gone to the server or RECEIVED have come back; 0 is no limit.
Connection N keeps both counts in the file STEM.N.
"""

import os
import select
import subprocess
import sys
from pathlib import Path

stem, limits = Path(sys.argv[1]), [int(word) for word in sys.argv[2:4]]
earlier = len(list(stem.parent.glob(f"{stem.name}.*")))
counts = os.open(f"{stem}.{earlier}", os.O_WRONLY | os.O_CREAT)
server = subprocess.Popen(sys.argv[4:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
sources, sinks, carried = [0, server.stdout.fileno()], [server.stdin, sys.stdout.buffer], [0, 0]
while data := os.read(source := select.select(sources, [], [])[0][0], 1 << 16):
    way = sources.index(source)
    if not earlier and 0 < limits[way] < carried[way]:
        break
    carried[way] += len(data)
    os.pwrite(counts, b"%d %d" % tuple(carried), 0)
    sinks[way].write(data)
    sinks[way].flush()
