//! The mock is a correct transport until it is scripted otherwise.

mod scripts;

use kvferry_engine::testing::conformance::Subject;
use kvferry_mock::Mock;

mod one_sided {
    use super::*;

    kvferry_engine::conformance!(Subject::new(Mock::new()).large_bytes(8 << 20));
}

mod under_grant {
    use super::*;

    kvferry_engine::conformance!(
        Subject::new(Mock::new().serving_under_grant()).large_bytes(8 << 20)
    );
}
