"""The loop that scores records. records.py prepares its tables, and reads unusual values."""

cimport numpy as cnp
from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject
from libc.math cimport isfinite

cnp.import_array()


cdef inline double get_value(cnp.ndarray table, Py_ssize_t row, Py_ssize_t column) noexcept:
    return (<const double *>cnp.PyArray_GETPTR2(table, row, column))[0]


def compute_record_scores(
    records, tuple keys, tuple targets, cnp.ndarray coef not None, intercept, read_value
):
    """Return the linear scores of `records`, with the shape (n,) if `coef` has one row.

    `records[i][keys[j]]` is the value of input j. `targets[j]` is that input's column of the
    float64 `coef`, or for a category a dict with the column of each level. For any value that is
    not a finite float, an int or a key of that dict, `read_value(j, value)` returns the column and
    the number to multiply it by.
    """
    cdef cnp.ndarray intercepts = cnp.PyArray_FROM_OTF(intercept, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)
    if not (cnp.PyArray_NDIM(coef) == 2 and cnp.PyArray_TYPE(coef) == cnp.NPY_FLOAT64):
        raise ValueError("coef_ must be a 2-D array.")
    cdef Py_ssize_t output_count = cnp.PyArray_DIM(coef, 0)
    if cnp.PyArray_SIZE(intercepts) != output_count:
        raise ValueError(f"intercept_ must have one value for each of coef_'s {output_count} rows.")
    cdef cnp.npy_intp[2] shape = [len(records), output_count]
    result = cnp.PyArray_EMPTY(1 if output_count == 1 else 2, shape, cnp.NPY_FLOAT64, 0)
    cdef double *scores = <double *>cnp.PyArray_DATA(result)
    cdef Py_ssize_t i, j, output, column
    cdef double number
    cdef PyObject *level_column
    for i in range(shape[0]):
        record = records[i]
        for output in range(output_count):
            scores[output] = (<const double *>cnp.PyArray_DATA(intercepts))[output]
        for j in range(len(keys)):
            value = record[keys[j]]
            target = targets[j]
            column = -1
            number = 1
            if type(target) is not dict:
                if isinstance(value, float) or type(value) is int:
                    number = value
                    column = target
            elif type(value) is str or type(value).__hash__ is not None:
                level_column = PyDict_GetItemWithError(target, value)
                if level_column != NULL:
                    column = <object>level_column
            if column < 0 or not isfinite(number):
                column, number = read_value(j, value)
            if not 0 <= column < cnp.PyArray_DIM(coef, 1):
                raise ValueError("coef_ has fewer columns than the fit had.")
            for output in range(output_count):
                scores[output] += number * get_value(coef, output, column)
        scores += output_count
    return result
