/* One launcher for every kernel: the Python module that extension.py builds. Each header needs those before it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <structmember.h>

#include "driver.h"
#include "host.h"
#include "packed_launch.h"
#include "launch.h"
#include "key.h"
#include "dispatcher.h"
#include "call_site.h"
#include "eager.h"

static PyObject* open_driver(PyObject* module, PyObject* args) {
  PyObject *path, *error_type;
  if (!PyArg_ParseTuple(args, "OO", &path, &error_type)) return NULL;
  Py_XSETREF(driver_error, Py_NewRef(error_type));
  if (path == Py_None) Py_RETURN_NONE;
  const char* text = PyUnicode_AsUTF8(path);
  if (text == NULL) return NULL;
  if (!bind_driver(text)) return PyErr_Format(driver_error, "cannot load the CUDA driver: %s", dlerror());
  if (CALL(path, cuDriverGetVersion, &driver.version) < 0) return NULL;
  Py_RETURN_NONE;
}

static PyObject* open_torch(PyObject* module, PyObject* args) {
  if (!PyArg_ParseTuple(args, "(KKKKK)iOOOOOOO", &torch.get.data_ptr, &torch.get.dtype, &torch.get.device_type,
                        &torch.get.device_index, &torch.get.current_stream, &torch.cuda, &torch.tensor_type,
                        &torch.parameter_type, &torch.profiler_globals, &torch.range_type,
                        &torch.count_dispatch_modes, &torch.is_jit_tracing, &torch.descriptor_fields))
    return NULL;
  Py_INCREF(args); /* keeps them all */
  Py_RETURN_NONE;
}

static PyObject* batch_dispatcher(PyObject* module, PyObject* args) { return new_dispatcher(args, dispatch_batch); }
static PyObject* kernel_dispatcher(PyObject* module, PyObject* args) { return new_dispatcher(args, dispatch_kernel); }
static PyObject* tuner_dispatcher(PyObject* module, PyObject* args) { return new_dispatcher(args, dispatch_tuner); }

#define METHOD(name) {#name, name, METH_VARARGS, NULL}
static PyMethodDef methods[] = {METHOD(open_driver),       METHOD(open_torch),   METHOD(batch_dispatcher),
                                METHOD(kernel_dispatcher), METHOD(tuner_dispatcher), {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "triton_hop_launcher", NULL, -1, methods};

#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))

PyMODINIT_FUNC PyInit_triton_hop_launcher(void) {
  if (!(INTERN(base) && INTERN(data_ptr) && INTERN(dtype) && INTERN(shape) && INTERN(strides) &&
        INTERN(_is_profiler_enabled)))
    return NULL;
  PyObject* module = PyModule_Create(&definition);
  if (module == NULL) return NULL;
  if (PyModule_AddType(module, &PackedLaunchType) < 0 || PyModule_AddType(module, &DispatcherType) < 0 ||
      PyModule_AddIntMacro(module, MAX_OPERANDS) < 0 || PyModule_AddIntMacro(module, MAX_PARAMETERS) < 0 ||
      PyModule_AddIntMacro(module, MAX_MAPS) < 0)
    Py_CLEAR(module);
  return module;
}
