//! Borrowing the memory of numpy arrays and torch tensors, and points in CUDA streams.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use kvferry::Error;
use kvferry::cuda::Device;
use kvferry::layout::views::View;
use kvferry::memory::{DeviceEvent, Region};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::errors::raise;

/// A writable array, and the object that keeps its memory where it is.
pub struct Array {
    pub view: View,
    addresses: Range<u64>,
    /// The CUDA device that it is on.
    device: Option<u32>,
    owner: Py<PyAny>,
}

impl Array {
    /// Borrows a torch tensor, or anything that has the buffer protocol. `name` is for errors.
    pub fn borrow(name: &str, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let refuse = |why: &str| raise(Error::config(format!("the array of `{name}` {why}")));
        let array = if object.hasattr("untyped_storage")? {
            Self::of_tensor(object, &refuse)?
        } else {
            Self::of_buffer(object, &refuse)?
        };
        if array.addresses.is_empty() {
            return Err(refuse("is empty"));
        }
        Ok(array)
    }

    fn of_tensor(tensor: &Bound<'_, PyAny>, refuse: &dyn Fn(&str) -> PyErr) -> PyResult<Self> {
        let place = tensor.getattr("device")?;
        let device = match place.getattr("type")?.extract::<String>()?.as_str() {
            "cpu" => None,
            "cuda" => Some(place.getattr("index")?.extract()?),
            other => return Err(refuse(&format!("is on `{other}`; it must be on cpu or cuda"))),
        };
        let item_bytes: u64 = tensor.call_method0("element_size")?.extract()?;
        let strides: Vec<u64> = tensor.call_method0("stride")?.extract()?;
        let strides = strides.iter().map(|items| items.saturating_mul(item_bytes));
        let shape: Vec<u64> = tensor.getattr("shape")?.extract()?;
        let dtype = tensor.getattr("dtype")?.to_string().replace("torch.", "");
        let view = View::new(dtype, item_bytes, shape.into_iter().zip(strides));
        let start: u64 = tensor.call_method0("data_ptr")?.extract()?;
        let addresses = start..start.saturating_add(view.extent_bytes());

        let storage = tensor.call_method0("untyped_storage")?;
        let storage_start: u64 = storage.call_method0("data_ptr")?.extract()?;
        let storage_bytes: u64 = storage.call_method0("nbytes")?.extract()?;
        if addresses.end > storage_start.saturating_add(storage_bytes) {
            return Err(refuse("reaches past the end of its storage"));
        }
        Ok(Self { view, addresses, device, owner: storage.unbind() })
    }

    fn of_buffer(object: &Bound<'_, PyAny>, refuse: &dyn Fn(&str) -> PyErr) -> PyResult<Self> {
        // While a memoryview lives, its source refuses to be resized or closed.
        let owner = PyMemoryView::from(object)
            .map_err(|cause| refuse(&format!("must be a numpy array or torch tensor ({cause})")))?;
        let buffer = PyUntypedBuffer::get(&owner)?;
        let format = buffer.format().to_string_lossy();
        if buffer.readonly() {
            return Err(refuse("is read-only"));
        }
        if format.contains('O') || buffer.suboffsets().is_some() {
            return Err(refuse("holds pointers; it must hold numbers"));
        }
        let strides = buffer.strides().iter().map(|&bytes| u64::try_from(bytes));
        let strides: Vec<_> =
            strides.collect::<Result<_, _>>().map_err(|_| refuse("has a negative stride"))?;
        let shape = buffer.shape().iter().map(|&len| len as u64);
        let dtype = object.getattr_opt("dtype")?.map_or(format.into(), |dtype| dtype.to_string());
        let view = View::new(dtype, buffer.item_size() as u64, shape.zip(strides));
        let start = buffer.buf_ptr().expose_provenance() as u64;
        let addresses = start..start.saturating_add(view.extent_bytes());
        Ok(Self { view, addresses, device: None, owner: owner.into_any().unbind() })
    }
}

/// Where an array starts.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub region: u32,
    pub offset: u64,
}

/// The regions that cover `arrays`, and each array's place in them.
///
/// Arrays share a region only if they overlap. The gap between two may be unmapped, and vLLM
/// backs each layer of an extensible cache with an allocation of its own.
pub fn regions(arrays: Vec<Array>) -> Result<(Vec<Region>, Vec<Origin>), Error> {
    let mut origins = vec![Origin::default(); arrays.len()];
    let mut arrays: Vec<_> = arrays.into_iter().enumerate().collect();
    arrays.sort_by_key(|(_, array)| (array.device, array.addresses.start));

    let mut stretches: Vec<Stretch> = Vec::new();
    for (index, Array { addresses, device, owner, .. }) in arrays {
        let overlaps =
            |last: &Stretch| last.device == device && addresses.start < last.addresses.end;
        if !stretches.last().is_some_and(overlaps) {
            stretches.push(Stretch { addresses: addresses.clone(), device, owners: Vec::new() });
        }
        let region = stretches.len() - 1;
        let stretch = &mut stretches[region];
        stretch.addresses.end = stretch.addresses.end.max(addresses.end);
        stretch.owners.push(owner);
        let offset = addresses.start - stretch.addresses.start;
        origins[index] = Origin { region: region as u32, offset };
    }
    let regions = stretches.into_iter().map(Stretch::into_region).collect::<Result<_, _>>()?;
    Ok((regions, origins))
}

/// The memory under arrays that overlap.
struct Stretch {
    addresses: Range<u64>,
    device: Option<u32>,
    owners: Vec<Py<PyAny>>,
}

impl Stretch {
    fn into_region(self) -> Result<Region, Error> {
        let (start, len) = (self.addresses.start, self.addresses.end - self.addresses.start);
        Ok(match self.device {
            // SAFETY: every byte lies within a writable array, whose owner the region keeps, and
            // Rust holds no reference into an array.
            None => unsafe { Region::from_host(start, len, self.owners) },
            // SAFETY: as above, for tensors on that device.
            Some(ordinal) => unsafe { Device::open(ordinal)?.borrow(start, len, self.owners) },
        })
    }
}

/// The point that a `torch.cuda.Stream` has been given work up to.
#[pyclass(frozen, module = "kvferry")]
pub struct CudaEvent(Arc<dyn DeviceEvent>);

#[pymethods]
impl CudaEvent {
    #[new]
    fn new(stream: &Bound<'_, PyAny>) -> PyResult<Self> {
        let ordinal = stream.getattr("device_index")?.extract()?;
        let handle = stream.getattr("cuda_stream")?.extract()?;
        let device = Device::open(ordinal).map_err(raise)?;
        // SAFETY: the handle is that of a stream of this device, which `stream` keeps alive.
        unsafe { device.record_event(handle) }.map(Self).map_err(raise)
    }
}

impl CudaEvent {
    pub fn shared(&self) -> Arc<dyn DeviceEvent> {
        self.0.clone()
    }
}
