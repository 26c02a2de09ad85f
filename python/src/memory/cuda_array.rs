//! Borrowing any array that has the CUDA array interface.

use pyo3::prelude::*;

use super::{Array, Refuse, finish_stream, refuse_for, strided_view};

/// A `kvferry._cuda_array.CudaArray`.
#[derive(FromPyObject)]
struct CudaArray {
    address: u64,
    is_read_only: bool,
    dtype: String,
    item_bytes: u64,
    shape: Vec<i64>,
    strides: Vec<i64>,
    stream: Option<u64>,
}

pub(super) fn borrow(object: &Bound<'_, PyAny>, refuse: Refuse<'_>) -> PyResult<Array> {
    let (py, reader) = (object.py(), object.py().import("kvferry._cuda_array")?);
    let failed = |cause| refuse_for(py, refuse, "has an unusable CUDA array interface", cause);
    let described = reader.call_method1("describe", (object,)).and_then(|it| it.extract());
    let CudaArray { address, is_read_only, dtype, item_bytes, shape, strides, stream } =
        described.map_err(failed)?;
    if is_read_only {
        return Err(refuse("is read-only"));
    }
    let view = strided_view(dtype, item_bytes, shape, strides, refuse)?;
    // The interface has no owner but the array itself.
    let mut array = Array::at(address, view, None, object.clone().unbind());
    array.check(refuse)?;
    let ends = (array.addresses.start, array.addresses.end - 1);
    let ordinal = reader.call_method1("device_of", ends).map_err(failed)?.extract()?;
    array.device = Some(ordinal);
    stream.map(|stream| finish_stream(py, ordinal, stream)).transpose()?;
    Ok(array)
}
