import sys

from arena.doctor.report import examine_machine

sys.exit(0 if examine_machine() else 1)
