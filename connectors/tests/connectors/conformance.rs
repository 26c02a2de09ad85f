//! The conformance suite, on each connector and on a stack.

use kvferry_connectors::connector_conformance;
use kvferry_connectors::testing::conformance::Subject;
use kvferry_mock::Mock;

use crate::support;

mod offload {
    use super::*;
    connector_conformance!(Subject::new(|| support::offload(1 << 20)));
}

mod transfer {
    use super::*;
    connector_conformance!(Subject::new(|| support::transfer(&Mock::new())));
}

mod push {
    use super::*;
    connector_conformance!(Subject::new(|| support::pushing(&Mock::new())));
}

mod offload_and_transfer {
    use super::*;
    connector_conformance!(Subject::new(|| {
        support::multi([support::offload(1 << 20), support::transfer(&Mock::new())])
    }));
}
