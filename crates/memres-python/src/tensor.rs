//! PyTorch's tensors, whose array interface names no stream and refuses parameters.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::array::{Layout, Place, numbers};
use crate::fields::item_size;

pub(crate) struct Torch {
    module: Py<PyAny>,
    tensor_class: Py<PyAny>,
    strided: Py<PyAny>,
    increment_version: Py<PyAny>,
}

impl Torch {
    /// PyTorch, if the object is a tensor. This never imports it.
    pub(crate) fn owning(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static Self>> {
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        let py = object.py();
        if TORCH.get(py).is_none()
            && let Some(module) = MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))?
            // Another thread may be halfway through the import, and then there is no tensor yet.
            && let Ok(torch) = Self::new(module)
        {
            TORCH.get_or_init(py, || torch);
        }
        let Some(torch) = TORCH.get(py) else { return Ok(None) };
        Ok(object.is_instance(torch.tensor_class.bind(py))?.then_some(torch))
    }

    fn new(module: Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            tensor_class: module.getattr("Tensor")?.unbind(),
            strided: module.getattr("strided")?.unbind(),
            increment_version: module.getattr("autograd")?.getattr("graph")?.getattr("increment_version")?.unbind(),
            module: module.unbind(),
        })
    }

    /// The tensor's layout, type and storage.
    pub(crate) fn describe<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        is_written: bool,
    ) -> PyResult<(Layout, Bound<'py, PyAny>, Bound<'py, PyAny>)> {
        let (py, torch) = (tensor.py(), self.module.bind(tensor.py()));
        let (has, says) = (|name| tensor.getattr(name)?.is_truthy(), |name| tensor.call_method0(name)?.is_truthy());
        let refuse = |reason: &'static str| Err(PyValueError::new_err(reason));
        // These let go of the GIL, so they come before all that has to agree.
        if says(intern!(py, "is_conj"))? || says(intern!(py, "is_neg"))? {
            return refuse("the tensor's memory does not hold its values; call resolve_conj() or resolve_neg() first");
        }
        let place = if has(intern!(py, "is_cuda"))? {
            let ordinal = tensor.call_method0(intern!(py, "get_device"))?;
            let stream = torch
                .getattr(intern!(py, "_C"))?
                .call_method1(intern!(py, "_cuda_getCurrentRawStream"), (&ordinal,))?;
            Place::Device { ordinal: Some(ordinal.extract()?), stream: Some(stream.extract()?) }
        } else if has(intern!(py, "is_cpu"))? {
            Place::Host
        } else {
            return refuse("only a tensor on the CPU or a CUDA device can be copied");
        };
        let is_strided = tensor.getattr(intern!(py, "layout"))?.is(&self.strided);
        if !is_strided || has(intern!(py, "is_quantized"))? || has(intern!(py, "is_nested"))? {
            return refuse("a sparse, quantized or nested tensor cannot be copied");
        }
        if is_written
            && has(intern!(py, "requires_grad"))?
            && torch.call_method0(intern!(py, "is_grad_enabled"))?.is_truthy()?
        {
            return refuse("the destination requires a gradient; copy under torch.no_grad()");
        }
        let (dtype, storage) =
            (tensor.getattr(intern!(py, "dtype"))?, tensor.call_method0(intern!(py, "untyped_storage"))?);
        let (item_size, number) = (item_size(&dtype)?, |name| tensor.call_method0(name)?.extract::<usize>());
        let (address, offset) = (number(intern!(py, "data_ptr"))?, number(intern!(py, "storage_offset"))?);
        let strides = numbers::<isize>(&tensor.call_method0(intern!(py, "stride"))?)?;
        let extents = numbers::<usize>(&tensor.getattr(intern!(py, "shape"))?)?;
        let room = storage.call_method0(intern!(py, "nbytes"))?.extract::<usize>()? / item_size.max(1);
        // A slice of a fake or freed tensor has its offset added to null.
        let address = if address == offset.wrapping_mul(item_size) { 0 } else { address };
        if address != 0 && last_index(offset, &extents, &strides).is_some_and(|last| last >= room) {
            return refuse("the tensor reaches past the end of its storage, which has been resized");
        }
        let layout = Layout {
            address,
            extents,
            strides: Some(strides.iter().map(|stride| stride.wrapping_mul(item_size as isize)).collect()),
            item_size,
            fields: None,
            place,
        };
        Ok((layout, dtype, storage))
    }

    /// So that autograd notices if it had saved the old values.
    pub(crate) fn note_write(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        self.increment_version.call1(tensor.py(), (tensor,)).map(drop)
    }
}

/// Where in its storage a tensor's last element is, if it has any. PyTorch has no negative strides.
fn last_index(offset: usize, extents: &[usize], strides: &[isize]) -> Option<usize> {
    extents.iter().zip(strides).try_fold(offset, |index, (extent, stride)| {
        Some(index.saturating_add(extent.checked_sub(1)?.saturating_mul(stride.unsigned_abs())))
    })
}
