"""An object as pickled bytes plus storages, under fastmove's pickler or another one."""
