"""The CPU path that every other compiled module calls through."""

cdef CpuPath paths[MAX_CPU_PATHS]
cdef int path_count = list_cpu_paths(paths)
cpu = paths[0]


def cpu_paths():
    return [paths[i].name.decode() for i in range(path_count)]


def cpu_path():
    return cpu.name.decode()


def use_cpu_path(name):
    global cpu
    names = cpu_paths()
    if name not in names:
        raise ValueError(f"STREAMREC_CPU is {name!r}, but this CPU runs only {', '.join(names)}")
    cpu = paths[<int>names.index(name)]
