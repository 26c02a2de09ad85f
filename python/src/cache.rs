//! Builds a cache from the descriptions in `kvferry._layout`.

use kvferry::connectors::GroupShape;
use kvferry::layout::views::{self, Layer, PackedState, Projection, Shard};
use kvferry::layout::{Group, GroupKind, Layout, Slice};
use kvferry::memory::{self, Region};
use kvferry::{Error, Role};
use pyo3::prelude::*;

use crate::errors::raise;
use crate::memory::{Array, regions};
use crate::numbers::setting;

/// A `kvferry.Group`.
#[derive(FromPyObject)]
pub struct GroupSpec<'py> {
    layers: Vec<Bound<'py, PyAny>>,
    tokens_per_block: i64,
    window: Option<i64>,
    recurrent: bool,
    chunked: bool,
    rebuilt: bool,
    null_block: Option<i64>,
    slice: Option<SliceSpec>,
}

/// A `kvferry.Slice`.
#[derive(FromPyObject)]
struct SliceSpec {
    rank: i64,
    ranks: i64,
    interleave: i64,
}

impl GroupSpec<'_> {
    pub fn shape(&self) -> PyResult<GroupShape> {
        let kind = match (self.window, self.recurrent) {
            (None, false) => GroupKind::Full,
            (Some(tokens), false) => GroupKind::Window { tokens: setting("window", tokens)? },
            (None, true) => GroupKind::State,
            (Some(_), true) => {
                return Err(raise(Error::config("a recurrent group cannot have a window")));
            }
        };
        let mut shape = GroupShape::new(kind, setting("tokens_per_block", self.tokens_per_block)?);
        shape.null_block = self.null_block.map(|id| setting("null_block", id)).transpose()?;
        (shape.is_chunked, shape.is_rebuilt) = (self.chunked, self.rebuilt);
        Ok(shape)
    }

    /// It has no parts yet. With no layer on this pipeline stage, no memory will bound its ids.
    fn unbounded(&self) -> PyResult<Group> {
        let shape = self.shape()?;
        let mut group = Group::new(shape.kind, shape.tokens_per_block, u32::MAX, Vec::new());
        group.null_block = shape.null_block;
        if let Some(SliceSpec { rank, ranks, interleave }) = self.slice {
            group.slice = Slice {
                rank: setting("the slice's rank", rank)?,
                ranks: setting("the slice's ranks", ranks)?,
                interleave: setting("the slice's interleave", interleave)?,
            };
            // The layers would otherwise be blamed for not fitting a share of nothing.
            if rank >= ranks {
                let message =
                    format!("the slice's rank is {rank}; it must be below ranks, {ranks}");
                return Err(raise(Error::config(message)));
            }
        }
        Ok(group)
    }
}

/// What every kind of layer states.
#[derive(FromPyObject)]
struct LayerSpec<'py> {
    kind: String,
    name: String,
    array: Bound<'py, PyAny>,
    replicas: i64,
}

#[derive(FromPyObject)]
struct AttentionSpec {
    dtype: Option<String>,
    tokens_per_cell: i64,
    opaque: Option<String>,
    columns: Vec<i64>,
}

#[derive(FromPyObject)]
struct StateSpec {
    dtype: Option<String>,
}

#[derive(FromPyObject)]
struct PackedSpec {
    /// Each state's element type, element size and shape.
    states: Vec<(String, u64, Vec<u64>)>,
    alignment_bytes: u64,
    /// Each projection's label, its channels, and whether it is replicated.
    projections: Option<Vec<(String, u64, bool)>>,
    conv_channels_first: bool,
}

fn layer(
    object: &Bound<'_, PyAny>,
    group: &Group,
    (tp_rank, tp_size): (u32, u32),
) -> PyResult<(Layer, Array)> {
    let LayerSpec { kind, name, array, replicas } = object.extract()?;
    let refuse = |why: &str| Err(Error::config(format!("`{name}` {why}")));
    let mut array = Array::borrow(&name, &array)?;
    let shard = Shard::of(tp_rank, tp_size, setting("replicas", replicas)?)
        .map_err(|cause| raise(Error::config(format!("`{name}`: {cause}"))))?;
    let layer = match (kind.as_str(), group.kind == GroupKind::State) {
        ("attention", false) => {
            let AttentionSpec { dtype, tokens_per_cell, opaque, columns } = object.extract()?;
            let columns = columns.into_iter().map(|bytes| setting("columns", bytes));
            let columns = columns.collect::<PyResult<Vec<u32>>>()?;
            array.view.dtype = dtype.unwrap_or(array.view.dtype);
            let mut layer = views::Attention::new(group.own_tokens_per_block());
            layer.tokens_per_cell = setting("tokens_per_cell", tokens_per_cell)?;
            layer.opaque = opaque.as_deref();
            layer.columns = &columns;
            Layer::attention(&name, &array.view, shard, &layer)
        }
        ("state", true) => {
            let StateSpec { dtype } = object.extract()?;
            array.view.dtype = dtype.unwrap_or(array.view.dtype);
            Layer::state(&name, &array.view, shard)
        }
        ("packed", true) => {
            let spec: PackedSpec = object.extract()?;
            let state = |(dtype, item_bytes, shape)| PackedState { dtype, item_bytes, shape };
            let projection =
                |(label, channels, replicated)| Projection { label, channels, replicated };
            let states = Vec::from_iter(spec.states.into_iter().map(state));
            let projections =
                spec.projections.map(|all| Vec::from_iter(all.into_iter().map(projection)));
            let mut layer = views::Packed::new(&states);
            layer.alignment_bytes = spec.alignment_bytes;
            layer.projections = projections.as_deref();
            layer.conv_channels_first = spec.conv_channels_first;
            Layer::packed(&name, &array.view, shard, &layer)
        }
        (_, true) => refuse("is attention, so its group cannot be recurrent"),
        (_, false) => refuse("is a state, so its group needs recurrent=True"),
    };
    Ok((layer.map_err(raise)?, array))
}

/// One rank's KV cache, over arrays that it keeps alive.
#[pyclass(frozen, module = "kvferry")]
pub struct Cache {
    pub memory: memory::Cache,
    tp_rank: Option<u32>,
    tp_size: Option<u32>,
}

impl Cache {
    /// Holds what was assumed for an omitted `tp_rank` or `tp_size` against the engine's role.
    pub fn check_defaults(&self, role: Role) -> Result<(), Error> {
        let (rank, ranks) = match role {
            Role::Rank { rank, ranks } => (rank, ranks),
            _ => (0, 1),
        };
        let mut parts = self.memory.layout().groups.iter().flat_map(|group| &group.parts);
        let is_divided = parts.any(|part| part.shard.len < part.shard.total);
        match (self.tp_rank, self.tp_size) {
            (_, None) if ranks > 1 => tracing::warn!(
                "the cache of rank {rank} of {ranks} has no `tp_size`, so it is taken to hold every \
                 head of its layers; pass `tp_rank` and `tp_size`, which is 1 if that is so"
            ),
            // Which ranks make up a pipeline stage is the host's choice, so nothing is derived.
            (None, Some(size)) if is_divided && !rank.is_multiple_of(size) => {
                return Err(Error::config(format!(
                    "the cache of rank {rank} has `tp_size` {size} but no `tp_rank`, so it would \
                     get the first rank's heads; pass `tp_rank`"
                )));
            }
            (None, Some(size)) if is_divided && ranks < size => tracing::warn!(
                "the cache has `tp_size` {size} but no `tp_rank`, so it is taken to hold the first \
                 rank's heads; pass `tp_rank`"
            ),
            _ => {}
        }
        Ok(())
    }
}

#[pymethods]
impl Cache {
    #[new]
    #[pyo3(signature = (model, groups, *, tp_rank=None, tp_size=None, elastic=false))]
    fn new(
        model: String,
        groups: Vec<GroupSpec<'_>>,
        tp_rank: Option<i64>,
        tp_size: Option<i64>,
        elastic: bool,
    ) -> PyResult<Self> {
        let tp_rank = tp_rank.map(|rank| setting("tp_rank", rank)).transpose()?;
        let tp_size = tp_size.map(|size| setting("tp_size", size)).transpose()?;
        let (rank, size) = (tp_rank.unwrap_or(0), tp_size.unwrap_or(1));
        if rank >= size {
            let message = format!("tp_rank is {rank}; it must be below tp_size, {size}");
            return Err(raise(Error::config(message)));
        }
        let specs = groups;
        let mut groups = specs.iter().map(GroupSpec::unbounded).collect::<PyResult<Vec<_>>>()?;

        let (mut layers, mut arrays) = (Vec::new(), Vec::new());
        for (index, spec) in specs.iter().enumerate() {
            for object in &spec.layers {
                let (layer, array) = layer(object, &groups[index], (rank, size))?;
                layers.push((index, layer));
                arrays.push(array);
            }
        }
        let (mut regions, origins) = regions(arrays).map_err(raise)?;
        if elastic {
            regions = regions.into_iter().map(Region::elastic).collect();
        }

        for ((index, layer), origin) in layers.into_iter().zip(origins) {
            let group = &mut groups[index];
            group.blocks = group.blocks.min(layer.blocks.try_into().unwrap_or(u32::MAX));
            group.parts.extend(layer.parts_at(origin.region, origin.offset));
        }
        let memory = memory::Cache::new(Layout::new(model, groups), regions).map_err(raise)?;
        Ok(Self { memory, tp_rank, tp_size })
    }

    /// How many blocks each group's arrays hold.
    #[getter]
    fn blocks(&self) -> Vec<u32> {
        self.memory.layout().groups.iter().map(|group| group.blocks).collect()
    }

    fn __repr__(&self) -> String {
        format!("Cache({:?}, blocks={:?})", self.memory.layout().model, self.blocks())
    }
}
