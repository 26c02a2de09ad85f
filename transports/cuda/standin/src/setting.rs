//! The ways in which a machine can differ from the usual one.

/// Something to pretend. Give it to [`Gpu::set`](crate::Gpu::set), to
/// [`StandIn::set`](crate::StandIn::set), or as a [variable](Self::variable) to a child process.
#[derive(Clone, Copy, Debug)]
pub enum Setting<'a> {
    /// The compute capability, major and minor. It is 9.0 otherwise.
    Capability(u32, u32),
    /// Whether there is an IMEX channel, without which fabric handles are refused. There is none.
    ImexChannel(bool),
    /// Parts two GPUs, given by [number](crate::Gpu::number), in addition to any others.
    NoPeerAccess(u32, u32),
    /// Parts every GPU from every other.
    NoPeerAccessAtAll,
    /// The PID namespace, in addition to the real one. It is 0 otherwise.
    PidNamespace(u64),
    /// The attribute `GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS`. It is 1 otherwise: the host can flush.
    RdmaFlushOptions(u32),
    /// The attribute `GPU_DIRECT_RDMA_WRITES_ORDERING`. It is 100 otherwise: ordered for the owner.
    RdmaOrdering(u32),
    /// Whether imported mappings lead to other memory than was exported, without any error.
    WrongImports(bool),
    /// Whether the copy kernel changes a byte of each word that it stores, without any error.
    WrongKernels(bool),
    /// Makes a function return an error and do nothing. It replaces the function's last failure.
    Fail {
        /// Its whole name, with or without `_v2`.
        function: &'a str,
        /// A `CUresult`. With 0, the function works again.
        code: u32,
        /// Only one call fails, after so many more have not. With `None`, they all do.
        after: Option<u64>,
    },
}

impl Setting<'_> {
    /// The name and value of the environment variable that makes this setting for a process.
    pub fn variable(self) -> (String, String) {
        let (name, value) = self.name_and_value();
        (format!("KVFERRY_STANDIN_{name}"), value)
    }

    pub(crate) fn name_and_value(self) -> (&'static str, String) {
        let flag = |is_on| u8::from(is_on).to_string();
        match self {
            Self::Capability(major, minor) => ("CAPABILITY", format!("{major}.{minor}")),
            Self::ImexChannel(is_there) => ("IMEX", flag(is_there)),
            Self::NoPeerAccess(one, other) => ("NO_PEER", format!("{one}-{other}")),
            Self::NoPeerAccessAtAll => ("NO_PEER", "all".into()),
            Self::PidNamespace(namespace) => ("PID_NAMESPACE", namespace.to_string()),
            Self::RdmaFlushOptions(options) => ("RDMA_FLUSH", options.to_string()),
            Self::RdmaOrdering(ordering) => ("RDMA_ORDERING", ordering.to_string()),
            Self::WrongImports(are_wrong) => ("WRONG_IMPORTS", flag(are_wrong)),
            Self::WrongKernels(are_wrong) => ("WRONG_KERNELS", flag(are_wrong)),
            Self::Fail { function, code, after } => {
                let after = after.map(|calls| format!("@{calls}")).unwrap_or_default();
                ("FAIL", format!("{function}={code}{after}"))
            }
        }
    }
}
