//! A stack's answers as the classes of `kvferry.connectors._results`.

use kvferry::connectors::{
    Blocks, Completion, Finished, Outcome, Params, PinChange, Source, Stat, StatKind, StoreEvent,
    Supply, Tier,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyRange};

use crate::engine::to_python;
use crate::errors::exception;

pub(super) type Object<'py> = PyResult<Bound<'py, PyAny>>;

fn classes(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static RESULTS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let import = || py.import("kvferry.connectors._results").map(Bound::unbind);
    Ok(RESULTS.get_or_try_init(py, import)?.bind(py))
}

pub(super) fn source(py: Python<'_>, source: Source) -> Object<'_> {
    let fields = (source.connector, source.tokens, source.tier.map(Tier::name));
    classes(py)?.call_method1(intern!(py, "Source"), fields)
}

pub(super) fn supply(py: Python<'_>, supply: Supply) -> Object<'_> {
    classes(py)?.call_method1(intern!(py, "Supply"), (supply.tokens, supply.needs_rebuild))
}

pub(super) fn finished(py: Python<'_>, finished: Finished) -> Object<'_> {
    let blocks = match finished.blocks {
        Blocks::Free => "free",
        Blocks::AfterLoad => "after_load",
        Blocks::AfterSave => "after_save",
    };
    // Raising would keep from the host what becomes of the blocks.
    let params = finished.params.unwrap_or_else(|error| {
        tracing::error!(%error, "a finished request gets no transfer params");
        Params::new()
    });
    classes(py)?.call_method1(intern!(py, "Finished"), (blocks, to_python(py, &params)?))
}

pub(super) fn pin_change(py: Python<'_>, change: PinChange) -> Object<'_> {
    let (request, pinned, blocks) = match change {
        PinChange::Pin { request, blocks } => (request, true, blocks),
        PinChange::Unpin { request, blocks } => (request, false, blocks),
    };
    classes(py)?.call_method1(intern!(py, "PinChange"), (&*request, pinned, blocks))
}

pub(super) fn store_event(py: Python<'_>, event: StoreEvent) -> PyResult<Option<Bound<'_, PyAny>>> {
    match event {
        StoreEvent::Stored { request, tier, group, positions, .. } => {
            let positions = PyRange::new(py, positions.start as isize, positions.end as isize)?;
            let fields = (&*request, tier.name(), group, positions);
            classes(py)?.call_method1(intern!(py, "Stored"), fields).map(Some)
        }
        StoreEvent::Removed { tier, group, hashes, .. } => {
            let fields = (tier.name(), group, Vec::from_iter(hashes.iter().map(|hash| hash.0)));
            classes(py)?.call_method1(intern!(py, "Removed"), fields).map(Some)
        }
        _ => Ok(None),
    }
}

fn completion<'py>(py: Python<'py>, completion: &Completion) -> Object<'py> {
    let (outcome, error) = match &completion.outcome {
        Outcome::Loaded => ("loaded", None),
        Outcome::LoadFailed(error) => ("load_failed", Some(exception(py, error)?)),
        Outcome::Saved => ("saved", None),
    };
    classes(py)?.call_method1(intern!(py, "Completion"), (&*completion.request, outcome, error))
}

pub(super) fn output<'py>(py: Python<'py>, ended: &[Completion], report: Vec<u8>) -> Object<'py> {
    let ended = ended.iter().map(|it| completion(py, it)).collect::<PyResult<Vec<_>>>()?;
    classes(py)?.call_method1(intern!(py, "Output"), (ended, report))
}

pub(super) fn stat<'py>(py: Python<'py>, stat: &Stat) -> Object<'py> {
    let kind = if stat.kind == StatKind::Counter { "counter" } else { "gauge" };
    let fields = (&stat.connector, &stat.name, (&stat.labels).into_py_dict(py)?, stat.value, kind);
    classes(py)?.call_method1(intern!(py, "Stat"), fields)
}
