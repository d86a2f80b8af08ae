# cython: auto_pickle=False
"""Looking up a batch's columns. With small batches, a consumer does little else."""

from cpython.sequence cimport PySequence_GetItem


cdef class Views:
    cdef public object _columns, _rows, _views

    cpdef _own_columns(self):
        if self._views is None:
            rows = self._rows
            self._views = (
                self._columns if rows is None else {name: column[rows] for name, column in self._columns.items()}
            )
        return self._views

    def __getitem__(self, name):
        if type(self._rows) is int:
            return PySequence_GetItem(self._columns[name], self._rows)
        return (self._own_columns() if self._views is None else self._views)[name]
