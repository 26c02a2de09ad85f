//! Borrowing any array that exports DLPack.

use dlpark::DlpackFlags;
use dlpark::ffi::{
    DLDataType, DLDataTypeCode as Code, DLDeviceType, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION,
};
use dlpark::python::{ImportedDlpack, dlpack_device, from_dlpack};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{Array, DEFAULT_STREAM, Refuse, finish_stream, refuse_for, strided_view};

/// An export, and the array that made it. Deleters take the GIL, which an engine's threads must
/// not, so it is a Python object: one that is dropped there waits for a thread that has the GIL.
#[pyclass(frozen)]
struct Loan {
    _export: ImportedDlpack,
    /// An export need not have a deleter, and then keeps nothing alive.
    _array: Py<PyAny>,
}

pub(super) fn borrow(array: &Bound<'_, PyAny>, refuse: Refuse<'_>) -> PyResult<Array> {
    let py = array.py();
    let failed = |cause| refuse_for(py, refuse, "cannot be exported by DLPack", cause);
    let place = dlpack_device(array.as_borrowed()).map_err(failed)?;
    let device = match place.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
        DLDeviceType::CUDA => Some(place.device_id.cast_unsigned()),
        DLDeviceType(other) => {
            return Err(refuse(&format!(
                "is on DLPack's device type {other}; it must be in host memory or a CUDA GPU's own"
            )));
        }
    };
    let export = export(array, device.is_some()).map_err(failed)?;
    if export.flags().contains(DlpackFlags::READ_ONLY) {
        return Err(refuse("is read-only"));
    }
    if export.flags().contains(DlpackFlags::IS_COPIED) {
        return Err(refuse("was exported as a copy, so no pull would reach it"));
    }
    let malformed = |cause| refuse(&format!("has a malformed DLPack export: {cause}"));
    let tensor = export.validate().map_err(malformed)?;
    if tensor.device() != place {
        return Err(refuse("was exported on another device than it says that it is on"));
    }

    let DLDataType { code, bits, lanes } = tensor.dtype();
    let item_bits = u64::from(bits) * u64::from(lanes);
    let is_padded = export.flags().contains(DlpackFlags::IS_SUBBYTE_TYPE_PADDED);
    let Some(dtype) = name_of(tensor.dtype()).filter(|_| item_bits % 8 == 0 && !is_padded) else {
        return Err(refuse(&format!(
            "has elements of DLPack's type {} with {item_bits} bits; view it as uint8",
            code.0
        )));
    };
    let strides = tensor.strides_or_compact().map_err(malformed)?;
    let strides = strides.iter().map(|items| items.saturating_mul(item_bits.cast_signed() / 8));
    let view = strided_view(dtype, item_bits / 8, tensor.shape().iter().copied(), strides, refuse)?;
    let base = tensor.data_ptr().expose_provenance() as u64;
    let start = if base == 0 { 0 } else { base.saturating_add(tensor.byte_offset()) };

    if let Some(ordinal) = device {
        finish_stream(py, ordinal, DEFAULT_STREAM)?;
    }
    let owner = Py::new(py, Loan { _export: export, _array: array.clone().unbind() })?;
    Ok(Array::at(start, view, device, owner.into_any()))
}

/// The producer of a CUDA array makes the default stream wait for its work on that.
fn export(array: &Bound<'_, PyAny>, is_cuda: bool) -> PyResult<ImportedDlpack> {
    let (py, older) = (array.py(), PyDict::new(array.py()));
    if is_cuda {
        older.set_item("stream", DEFAULT_STREAM)?;
    }
    let newer = older.copy()?;
    newer.set_item("max_version", (DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION))?;
    newer.set_item("copy", false)?;
    let capsule = match array.call_method("__dlpack__", (), Some(&newer)) {
        // A producer from before DLPack 1 knows neither keyword, and never copies.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            array.call_method("__dlpack__", (), Some(&older))
        }
        outcome => outcome,
    }?;
    from_dlpack(capsule.as_borrowed(), None, None)
}

/// The name that numpy and torch have for it, since the two sides of a handoff compare names.
fn name_of(DLDataType { code, bits, lanes }: DLDataType) -> Option<String> {
    let name = match (code, bits) {
        (Code::INT, _) => &format!("int{bits}"),
        (Code::UINT, _) => &format!("uint{bits}"),
        (Code::FLOAT, _) => &format!("float{bits}"),
        (Code::BFLOAT, _) => &format!("bfloat{bits}"),
        (Code::COMPLEX, _) => &format!("complex{bits}"),
        (Code::BOOL, 8) => "bool",
        (Code::FLOAT8_E3M4, 8) => "float8_e3m4",
        (Code::FLOAT8_E4M3, 8) => "float8_e4m3",
        (Code::FLOAT8_E4M3B11FNUZ, 8) => "float8_e4m3b11fnuz",
        (Code::FLOAT8_E4M3FN, 8) => "float8_e4m3fn",
        (Code::FLOAT8_E4M3FNUZ, 8) => "float8_e4m3fnuz",
        (Code::FLOAT8_E5M2, 8) => "float8_e5m2",
        (Code::FLOAT8_E5M2FNUZ, 8) => "float8_e5m2fnuz",
        (Code::FLOAT8_E8M0FNU, 8) => "float8_e8m0fnu",
        (Code::FLOAT4_E2M1FN, 4) => "float4_e2m1fn",
        _ => return None,
    };
    Some(if lanes == 1 { name.into() } else { format!("{name}_x{lanes}") })
}
