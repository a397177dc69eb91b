//! Where an array of any library is, how it is laid out, and which stream orders it.

use std::ops::Range;
use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyMemoryView, PyTuple, PyType};
use pyo3::{ffi, intern};
use smallvec::SmallVec;

use crate::allocation::Allocation;
use crate::device_buffer::DeviceBuffer;
use crate::fields::{self, item_size};
use crate::tensor::Torch;

const MASKED: &str = "an array with a mask cannot be copied";

pub(crate) type List<T> = SmallVec<T, 8>;

/// What a copy does with an array.
pub(crate) struct Role {
    pub(crate) is_written: bool,
    /// Whether the other side is a `DeviceBuffer`, so that any element type will do.
    pub(crate) is_bytes: bool,
}

pub(crate) enum Place {
    Host,
    Ours(Arc<Allocation>),
    /// Each is none if the array does not say.
    Device {
        ordinal: Option<usize>,
        stream: Option<usize>,
    },
}

/// All that a copy needs, with no Python object in it.
pub(crate) struct Layout {
    pub(crate) address: usize,
    pub(crate) extents: List<usize>,
    /// In bytes; none if it is row-major.
    pub(crate) strides: Option<List<isize>>,
    pub(crate) item_size: usize,
    /// The bytes of each element that may be written, unless all may.
    pub(crate) fields: Option<Vec<Range<usize>>>,
    pub(crate) place: Place,
}

impl Layout {
    pub(crate) fn of_bytes(allocation: Arc<Allocation>) -> Self {
        let (address, extents) = (allocation.address(), [allocation.len()][..].into());
        Self { address, extents, strides: None, item_size: 1, fields: None, place: Place::Ours(allocation) }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.extents.iter().fold(self.item_size, |bytes, &extent| bytes.saturating_mul(extent))
    }
}

/// An array whose memory stays where it is while this and the object that it describes live.
pub(crate) struct Array<'py> {
    pub(crate) layout: Layout,
    /// NumPy's or PyTorch's; none for plain bytes.
    pub(crate) dtype: Option<Bound<'py, PyAny>>,
    /// For a tensor: PyTorch, and its storage, which another thread could replace.
    pub(crate) torch: Option<(&'static Torch, Bound<'py, PyAny>)>,
    _export: Option<Export<'py>>,
}

impl<'py> Array<'py> {
    pub(crate) fn new(object: &Bound<'py, PyAny>, Role { is_written, is_bytes }: Role) -> PyResult<Self> {
        static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = object.py();
        let (class, ndarray) = (object.get_type(), NDARRAY.import(py, "numpy", "ndarray")?);
        if class.is_subclass(ndarray)? {
            if !class.is(ndarray) && object.hasattr(intern!(py, "_mask"))? {
                return Err(PyValueError::new_err(MASKED));
            }
            Self::of_ndarray(object, is_written)
        } else if let Ok(buffer) = object.cast::<DeviceBuffer>() {
            Ok(Self { layout: Layout::of_bytes(buffer.get().allocation()), dtype: None, torch: None, _export: None })
        } else if let Some(torch) = Torch::owning(object)? {
            let (layout, dtype, storage) = torch.describe(object, is_written)?;
            Ok(Self { layout, dtype: Some(dtype), torch: Some((torch, storage)), _export: None })
        } else if let Some(interface) = object.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
            Self::of_interface(object, interface.cast()?, is_written)
        } else if !is_written && is_scalar(object)? {
            Self::of_ndarray(&numpy(py)?.call_method1(intern!(py, "asarray"), (object,))?, is_written)
        } else {
            let memory = PyMemoryView::from(object).map_err(|cause| match cause.is_instance_of::<PyTypeError>(py) {
                true => {
                    PyTypeError::new_err(format!("expected an array or a buffer object, not {}", object.get_type()))
                }
                false => cause,
            })?;
            // NumPy has no type for some formats. It is needed only for references, and for its own views of fields.
            if is_bytes && !has_references(&memory)? && !memory.getattr(intern!(py, "obj"))?.is_instance(ndarray)? {
                return Self::of_buffer(&memory, is_written);
            }
            Self::of_ndarray(&numpy(py)?.call_method1(intern!(py, "asarray"), (memory,))?, is_written)
        }
    }

    fn of_ndarray(array: &Bound<'py, PyAny>, is_written: bool) -> PyResult<Self> {
        let dtype = plain(array.getattr(intern!(array.py(), "dtype"))?)?;
        Self::of_buffer(array, is_written)?.typed(array, dtype, is_written)
    }

    fn of_buffer(object: &Bound<'py, PyAny>, is_written: bool) -> PyResult<Self> {
        let export = Export::new(object)?;
        let view = &*export.0;
        require_writable(is_written, view.readonly != 0)?;
        // SAFETY: a strided export has so many extents and strides.
        let read = |list: *const isize| (0..view.ndim as usize).map(move |axis| unsafe { list.add(axis).read() });
        let layout = Layout {
            address: view.buf as usize,
            extents: read(view.shape).map(|extent| extent as usize).collect(),
            strides: (!view.strides.is_null()).then(|| read(view.strides).collect()),
            item_size: view.itemsize as usize,
            fields: None,
            place: Place::Host,
        };
        Ok(Self { layout, dtype: None, torch: None, _export: Some(export) })
    }

    fn typed(mut self, array: &Bound<'py, PyAny>, dtype: Bound<'py, PyAny>, is_written: bool) -> PyResult<Self> {
        if is_written {
            self.layout.fields = fields::writable(array, &dtype)?;
        }
        Ok(Self { dtype: Some(dtype), ..self })
    }

    fn of_interface(array: &Bound<'py, PyAny>, interface: &Bound<'py, PyDict>, is_written: bool) -> PyResult<Self> {
        static DTYPE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = array.py();
        let required = |key| interface.as_any().get_item(key);
        let optional = |key| Ok::<_, PyErr>(interface.get_item(key)?.filter(|value| !value.is_none()));
        if optional(intern!(py, "mask"))?.is_some() {
            return Err(PyValueError::new_err(MASKED));
        }
        let data = required(intern!(py, "data"))?;
        require_writable(is_written, data.get_item(1)?.is_truthy()?)?;
        // The interface's own name for the type does not tell bfloat16 from any other two bytes.
        let dtype_class = DTYPE.import(py, "numpy", "dtype")?;
        let dtype = plain(match array.getattr_opt(intern!(py, "dtype"))? {
            Some(dtype) if dtype.is_instance(dtype_class)? => dtype,
            _ => dtype_class.call1((required(intern!(py, "typestr"))?,))?,
        })?;
        let device = array.getattr_opt(intern!(py, "__dlpack_device__"))?;
        let layout = Layout {
            address: data.get_item(0)?.extract()?,
            extents: numbers(&required(intern!(py, "shape"))?)?,
            strides: optional(intern!(py, "strides"))?.map(|strides| numbers(&strides)).transpose()?,
            item_size: item_size(&dtype)?,
            fields: None,
            place: Place::Device {
                ordinal: device.map(|ask| ask.call0()?.get_item(1)?.extract()).transpose()?,
                stream: optional(intern!(py, "stream"))?.map(|stream| stream.extract()).transpose()?,
            },
        };
        Self { layout, dtype: None, torch: None, _export: None }.typed(array, dtype, is_written)
    }
}

pub(crate) fn numpy(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static NUMPY: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    NUMPY.get_or_try_init(py, || py.import("numpy").map(Bound::unbind)).map(|module| module.bind(py))
}

pub(crate) fn numbers<'py, T>(tuple: &Bound<'py, PyAny>) -> PyResult<List<T>>
where
    T: for<'a> FromPyObject<'a, 'py, Error = PyErr>,
{
    tuple.cast::<PyTuple>()?.iter_borrowed().map(|number| number.extract()).collect()
}

/// Refuses a NumPy type whose bytes are not its values.
pub(crate) fn plain(dtype: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    if dtype.getattr(intern!(dtype.py(), "hasobject"))?.is_truthy()? {
        return Err(PyTypeError::new_err(format!("elements of type {dtype} are references, not plain bytes")));
    }
    Ok(dtype)
}

/// The buffers of NumPy's dates and records do not tell their type.
fn is_scalar(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    static GENERIC: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    Ok(!object.is_instance_of::<PyBytes>() && object.is_instance(GENERIC.import(object.py(), "numpy", "generic")?)?)
}

fn has_references(memory: &Bound<'_, PyMemoryView>) -> PyResult<bool> {
    let format: String = memory.getattr(intern!(memory.py(), "format"))?.extract()?;
    // The names of fields stand between colons. Those of ctypes may contain one, but it gives each type a byte order.
    Ok(format.contains("<O") || format.split(':').step_by(2).any(|types| types.contains('O')))
}

/// A name for a type that is the same in NumPy and PyTorch.
pub(crate) fn type_name<'py>(dtype: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    const MAX_NAMES: usize = 256;
    // NumPy takes microseconds to name a type.
    static NAMES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let py = dtype.py();
    let names = NAMES.get_or_init(py, || PyDict::new(py).unbind()).bind(py);
    if let Some(name) = names.get_item(dtype)? {
        return Ok(name);
    }
    if names.len() >= MAX_NAMES {
        names.clear();
    }
    let name = dtype.str()?.call_method1("removeprefix", ("torch.",))?;
    names.set_item(dtype, &name).map(|()| name)
}

fn require_writable(is_written: bool, is_read_only: bool) -> PyResult<()> {
    if is_written && is_read_only { Err(PyValueError::new_err("the destination is read-only")) } else { Ok(()) }
}

/// An object's buffer without its format, which PyO3 would ask for and NumPy cannot give for every type.
struct Export<'py>(Box<ffi::Py_buffer>, Python<'py>);

impl<'py> Export<'py> {
    fn new(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: we hold the GIL, and the view does not move.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *view, ffi::PyBUF_STRIDES) } {
            0 => Ok(Self(view, object.py())),
            _ => Err(PyErr::fetch(object.py())),
        }
    }
}

impl Drop for Export<'_> {
    fn drop(&mut self) {
        // SAFETY: the view was filled, and we hold the GIL.
        unsafe { ffi::PyBuffer_Release(&raw mut *self.0) };
    }
}
