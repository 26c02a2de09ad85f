//! Builds a cache from the descriptions in `kvferry._layout`.

use kvferry::Error;
use kvferry::layout::{BlockId, Group, GroupKind, Layout};
use kvferry::memory::{self, Region};
use pyo3::prelude::*;

use crate::errors::raise;
use crate::memory::{Array, regions};
use crate::parts::{self, Layer, PackedState, Shard};

/// A `kvferry.Group`.
#[derive(FromPyObject)]
pub struct GroupSpec<'py> {
    layers: Vec<Bound<'py, PyAny>>,
    pub tokens_per_block: u32,
    window: Option<u32>,
    recurrent: bool,
    pub null_block: Option<BlockId>,
}

impl GroupSpec<'_> {
    pub fn kind(&self) -> PyResult<GroupKind> {
        match (self.window, self.recurrent) {
            (None, false) => Ok(GroupKind::Full),
            (Some(tokens), false) => Ok(GroupKind::Window { tokens }),
            (None, true) => Ok(GroupKind::State),
            (Some(_), true) => Err(raise(Error::config("a recurrent group cannot have a window"))),
        }
    }
}

/// What every kind of layer states.
#[derive(FromPyObject)]
struct LayerSpec<'py> {
    kind: String,
    name: String,
    array: Bound<'py, PyAny>,
    replicas: u32,
}

#[derive(FromPyObject)]
struct AttentionSpec {
    dtype: Option<String>,
    tokens_per_cell: u32,
    opaque: Option<String>,
}

#[derive(FromPyObject)]
struct MambaSpec {
    mixer: String,
    /// Each state's element type, element size and shape.
    states: Vec<(String, u64, Vec<u64>)>,
    alignment_bytes: u64,
    conv_channels_first: bool,
    one_group: bool,
}

fn layer(
    object: &Bound<'_, PyAny>,
    group: &GroupSpec,
    (tp_rank, tp_size): (u32, u32),
) -> PyResult<(Layer, Array)> {
    let LayerSpec { kind, name, array, replicas } = object.extract()?;
    let refuse = |why: String| raise(Error::config(format!("`{name}` {why}")));
    let mut array = Array::borrow(&name, &array)?;
    let shard = Shard::of(tp_rank, tp_size, replicas).map_err(refuse)?;
    let layer = match (kind.as_str(), group.recurrent) {
        ("attention", false) => {
            let AttentionSpec { dtype, tokens_per_cell, opaque } = object.extract()?;
            array.view.dtype = dtype.unwrap_or(array.view.dtype);
            let (tokens_per_block, opaque) = (group.tokens_per_block, opaque.as_deref());
            let layer = parts::Attention { tokens_per_block, tokens_per_cell, opaque };
            parts::attention(&name, &array.view, shard, &layer)
        }
        ("state", true) => parts::state(&name, &array.view, shard),
        ("mamba", true) => {
            let spec: MambaSpec = object.extract()?;
            let packed = |(dtype, item_bytes, shape)| PackedState { dtype, item_bytes, shape };
            let layer = parts::Mamba {
                mixer: &spec.mixer,
                states: &spec.states.into_iter().map(packed).collect::<Vec<_>>(),
                alignment_bytes: spec.alignment_bytes,
                conv_channels_first: spec.conv_channels_first,
                one_group: spec.one_group,
            };
            parts::mamba(&name, &array.view, shard, &layer)
        }
        (_, true) => Err("is attention, so its group cannot be recurrent".into()),
        (_, false) => Err("is a state, so its group needs recurrent=True".into()),
    };
    Ok((layer.map_err(refuse)?, array))
}

/// One rank's KV cache, over arrays that it keeps alive.
#[pyclass(frozen, module = "kvferry")]
pub struct Cache(pub memory::Cache);

#[pymethods]
impl Cache {
    #[new]
    #[pyo3(signature = (model, groups, *, tp_rank=0, tp_size=1, elastic=false))]
    fn new(
        model: String,
        groups: Vec<GroupSpec<'_>>,
        tp_rank: u32,
        tp_size: u32,
        elastic: bool,
    ) -> PyResult<Self> {
        if tp_rank >= tp_size {
            let message = format!("tp_rank is {tp_rank}; it must be below tp_size, {tp_size}");
            return Err(raise(Error::config(message)));
        }
        let (mut layers, mut arrays) = (Vec::new(), Vec::new());
        for (index, group) in groups.iter().enumerate() {
            for object in &group.layers {
                let (layer, array) = layer(object, group, (tp_rank, tp_size))?;
                layers.push((index, layer));
                arrays.push(array);
            }
        }
        let (mut regions, origins) = regions(arrays).map_err(raise)?;
        if elastic {
            regions = regions.into_iter().map(Region::elastic).collect();
        }

        // A group with no layer on this pipeline stage has no memory to bound its ids.
        let unbounded = |spec: &GroupSpec| {
            let mut group = Group::new(spec.kind()?, spec.tokens_per_block, u32::MAX, Vec::new());
            group.null_block = spec.null_block;
            Ok(group)
        };
        let mut groups = groups.iter().map(unbounded).collect::<PyResult<Vec<_>>>()?;
        for ((index, layer), origin) in layers.into_iter().zip(origins) {
            let group = &mut groups[index];
            group.blocks = group.blocks.min(layer.blocks.try_into().unwrap_or(u32::MAX));
            let placed = |part| parts::shifted(part, origin.region, origin.offset);
            group.parts.extend(layer.parts.into_iter().map(placed));
        }
        memory::Cache::new(Layout::new(model, groups), regions).map(Self).map_err(raise)
    }

    /// How many blocks each group's arrays hold.
    #[getter]
    fn blocks(&self) -> Vec<u32> {
        self.0.layout().groups.iter().map(|group| group.blocks).collect()
    }

    fn __repr__(&self) -> String {
        format!("Cache({:?}, blocks={:?})", self.0.layout().model, self.blocks())
    }
}
