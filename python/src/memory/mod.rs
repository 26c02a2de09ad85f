//! Borrowing the memory of arrays, and points in CUDA streams.
#![allow(unsafe_code)]

mod cuda_array;
mod dlpack;

use std::ops::Range;
use std::sync::Arc;

use kvferry::Error;
use kvferry::cuda::Device;
use kvferry::layout::views::View;
use kvferry::memory::{DeviceEvent, Region};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::errors::raise;
use crate::numbers::argument;

/// How both protocols name the legacy default stream, which is 0 to a [`Device`].
const DEFAULT_STREAM: u64 = 1;

/// Makes the error for an array, from the words that follow its name.
type Refuse<'a> = &'a dyn Fn(&str) -> PyErr;

/// A refusal that has `cause` as its cause, unless that is something like Ctrl-C.
fn refuse_for(py: Python<'_>, refuse: Refuse<'_>, why: &str, cause: PyErr) -> PyErr {
    if !cause.is_instance_of::<PyException>(py) {
        return cause;
    }
    let error = refuse(&format!("{why} ({cause})"));
    error.set_cause(py, Some(cause));
    error
}

/// `strides` are in bytes.
fn strided_view(
    dtype: String,
    item_bytes: u64,
    shape: impl IntoIterator<Item = i64>,
    strides: impl IntoIterator<Item = i64>,
    refuse: Refuse<'_>,
) -> PyResult<View> {
    let axes = shape.into_iter().zip(strides).map(|(len, stride)| {
        let len = len.try_into().map_err(|_| refuse("has a negative length"))?;
        Ok((len, stride.try_into().map_err(|_| refuse("has a negative stride"))?))
    });
    Ok(View::new(dtype, item_bytes, axes.collect::<PyResult<Vec<_>>>()?))
}

/// Waits for the work on a stream that an array's producer has named, as either protocol demands.
fn finish_stream(py: Python<'_>, ordinal: u32, stream: u64) -> PyResult<()> {
    let device = Device::open(ordinal).map_err(raise)?;
    let stream = if stream == DEFAULT_STREAM { 0 } else { stream };
    // SAFETY: the producer keeps that stream alive for as long as the array, which the caller has.
    let event = unsafe { device.record_event(stream) }.map_err(raise)?;
    py.detach(|| event.wait()).map_err(raise)
}

/// A writable array, and the object that keeps its memory where it is.
pub struct Array {
    pub view: View,
    addresses: Range<u64>,
    /// The CUDA device that it is on.
    device: Option<u32>,
    owner: Py<PyAny>,
}

impl Array {
    /// Borrows a torch tensor, or else by the first protocol that `object` has. `name` is for errors.
    pub fn borrow(name: &str, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let refuse = &|why: &str| raise(Error::config(format!("the array of `{name}` {why}")));
        let array = if object.hasattr("untyped_storage")? {
            Self::of_tensor(object, refuse)
        } else {
            // While a memoryview lives, its source refuses to be resized or closed.
            match PyMemoryView::from(object) {
                Ok(owner) => Self::of_buffer(object, owner, refuse),
                Err(_) if object.hasattr("__dlpack__")? => dlpack::borrow(object, refuse),
                Err(_) if object.hasattr("__cuda_array_interface__")? => {
                    cuda_array::borrow(object, refuse)
                }
                Err(cause) => Err(refuse(&format!(
                    "must be a numpy array or torch tensor, or have the buffer protocol, DLPack or \
                     the CUDA array interface ({cause})"
                ))),
            }
        }?;
        array.check(refuse).map(|()| array)
    }

    fn at(start: u64, view: View, device: Option<u32>, owner: Py<PyAny>) -> Self {
        Self { addresses: start..start.saturating_add(view.extent_bytes()), view, device, owner }
    }

    fn check(&self, refuse: Refuse<'_>) -> PyResult<()> {
        match self.addresses {
            Range { end: u64::MAX, .. } => Err(refuse("lies past the end of any memory")),
            Range { start, end } if start == end => Err(refuse("is empty")),
            Range { start: 0, .. } => Err(refuse("has no memory behind it")),
            _ => Ok(()),
        }
    }

    fn of_tensor(tensor: &Bound<'_, PyAny>, refuse: Refuse<'_>) -> PyResult<Self> {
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

    fn of_buffer(
        object: &Bound<'_, PyAny>,
        owner: Bound<'_, PyMemoryView>,
        refuse: Refuse<'_>,
    ) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(&owner)?;
        let format = buffer.format().to_string_lossy();
        if buffer.readonly() {
            return Err(refuse("is read-only"));
        }
        if format.contains('O') || buffer.suboffsets().is_some() {
            return Err(refuse("holds pointers; it must hold numbers"));
        }
        let strides = buffer.strides().iter().map(|&bytes| bytes as i64);
        let shape = buffer.shape().iter().map(|&len| len as i64);
        let dtype = object.getattr_opt("dtype")?.map_or(format.into(), |dtype| dtype.to_string());
        let view = strided_view(dtype, buffer.item_size() as u64, shape, strides, refuse)?;
        let start = buffer.buf_ptr().expose_provenance() as u64;
        Ok(Self::at(start, view, None, owner.into_any().unbind()))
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
            // SAFETY: as above, for arrays on that device.
            Some(ordinal) => unsafe { Device::open(ordinal)?.borrow(start, len, self.owners) },
        })
    }
}

/// The point that a stream has been given work up to. It is a `torch.cuda.Stream`; or, with the
/// index of its `device`, anything that has `__cuda_stream__`, or a stream's handle.
#[pyclass(frozen, module = "kvferry")]
pub struct CudaEvent(Arc<dyn DeviceEvent>);

#[pymethods]
impl CudaEvent {
    #[new]
    #[pyo3(signature = (stream, *, device=None))]
    fn new(stream: &Bound<'_, PyAny>, device: Option<i64>) -> PyResult<Self> {
        let (ordinal, handle) = match device {
            Some(ordinal) => (argument("device", ordinal)?, handle_of(stream)?),
            None if stream.hasattr(intern!(stream.py(), "cuda_stream"))? => (
                stream.getattr(intern!(stream.py(), "device_index"))?.extract()?,
                stream.getattr(intern!(stream.py(), "cuda_stream"))?.extract()?,
            ),
            None => {
                return Err(raise(Error::invalid("a stream that is not torch's needs `device`")));
            }
        };
        let device = Device::open(ordinal).map_err(raise)?;
        // SAFETY: the handle is that of a stream of this device, which `stream` keeps alive.
        unsafe { device.record_event(handle) }.map(Self).map_err(raise)
    }
}

fn handle_of(stream: &Bound<'_, PyAny>) -> PyResult<u64> {
    if let Some(protocol) = stream.getattr_opt("__cuda_stream__")? {
        // Its version comes first.
        return protocol.call0()?.get_item(1)?.extract();
    }
    stream.getattr_opt("cuda_stream")?.as_ref().unwrap_or(stream).extract()
}

impl CudaEvent {
    pub fn shared(&self) -> Arc<dyn DeviceEvent> {
        self.0.clone()
    }
}
