//! UCX's worker addresses and packed keys, read as its releases 1.18 to 1.23 read them.
//!
//! UCX is given neither's length and believes every field, so a peer's are walked here first. What
//! a lane keeps inside them, such as a process id or a card's key, is its own and is not looked into.

use kvferry_engine::memory::Place;

/// UCX's tables of a peer have this many rows.
const MOST_LANES: usize = 128;
const MOST_DOMAINS: u8 = 64;
/// A key ends with its device, three bytes for the distance to each other one, and a mark.
const LONGEST_KEY_TAIL: usize = 1 + 3 * 255 + 1;
/// A lane reads as much as it expects, whatever length is stated, and no field can be longer.
const PADDING_BYTES: usize = 256;
/// Ends a key's list of distances.
const NO_DEVICE: u8 = 0xff;

/// Says what is wrong.
pub(super) type Flaw = &'static str;

/// One transport on one device, as an address lists it.
pub(super) struct Lane {
    name_checksum: [u8; 2],
    has_device_address: bool,
    has_interface_address: bool,
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    const SHORT: Flaw = "it is cut short";

    fn skip(&mut self, bytes: u8) -> Result<(), Flaw> {
        self.0.split_off(..bytes.into()).map(drop).ok_or(Self::SHORT)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Flaw> {
        let (first, rest) = self.0.split_first_chunk().ok_or(Self::SHORT)?;
        self.0 = rest;
        Ok(*first)
    }

    fn byte(&mut self) -> Result<u8, Flaw> {
        self.array().map(|[byte]| byte)
    }

    /// A byte of flags, and the number in its `mask`. In version 2, the largest says that the
    /// number is in the next byte.
    fn flagged(&mut self, mask: u8, is_v2: bool) -> Result<(u8, u8), Flaw> {
        let byte = self.byte()?;
        Ok((byte & !mask, if is_v2 && byte & mask == mask { self.byte()? } else { byte & mask }))
    }
}

fn require(holds: bool, flaw: Flaw) -> Result<(), Flaw> {
    holds.then_some(()).ok_or(flaw)
}

/// The lanes of a worker's address, which must end where they do.
pub(super) fn lanes(address: &[u8]) -> Result<Vec<Lane>, Flaw> {
    const HAS_NO_LANES: u8 = 0x80;
    const IS_LAST: u8 = 0x80;
    const HAS_PATHS: u8 = 0x40;
    const HAS_SYSTEM_DEVICE: u8 = 0x20;
    const HAS_ENDPOINTS: u8 = 0x40;

    let (mut reader, mut lanes) = (Reader(address), Vec::new());
    let is_v2 = header(&mut reader)?;
    require(reader.0.first() != Some(&NO_DEVICE), "it has no device")?;
    for _ in 0..MOST_LANES {
        let (domain_flags, domain) = reader.flagged(if is_v2 { 0x7f } else { 0x1f }, is_v2)?;
        require(domain < MOST_DOMAINS, "it names a memory domain that UCX has no room for")?;
        let (device_flags, device_bytes) = reader.flagged(0x1f, is_v2)?;
        require(device_flags & HAS_PATHS == 0 || reader.byte()? > 0, "a device has no path")?;
        reader.skip((device_flags & HAS_SYSTEM_DEVICE != 0).into())?;
        reader.skip(device_bytes)?;

        let mut has_more = domain_flags & HAS_NO_LANES == 0;
        while has_more {
            require(lanes.len() < MOST_LANES, "it has more lanes than UCX has room for")?;
            let name_checksum = reader.array()?;
            attributes(&mut reader, is_v2)?;
            let (flags, interface_bytes) = reader.flagged(0x3f, is_v2)?;
            require(flags & HAS_ENDPOINTS == 0, "it is an endpoint's, not a worker's")?;
            reader.skip(interface_bytes)?;
            has_more = flags & IS_LAST == 0;
            lanes.push(Lane {
                name_checksum,
                has_device_address: device_bytes > 0,
                has_interface_address: interface_bytes > 0,
            });
        }
        if device_flags & IS_LAST != 0 {
            require(reader.0.is_empty(), "it goes on after its last device")?;
            return require(!lanes.is_empty(), "it has no lane").map(|()| lanes);
        }
    }
    Err("it has more devices than UCX has room for")
}

/// Says whether the address is of version 2.
fn header(reader: &mut Reader) -> Result<bool, Flaw> {
    const HAS_NAME: u8 = 1;
    const HAS_WORKER_ID: u8 = 2;
    const HAS_CLIENT_ID: u8 = 4;

    let first = reader.byte()?;
    let (is_v2, flags) = match first & 0xf {
        0 => (false, first >> 4),
        1 => (true, reader.byte()?),
        _ => return Err("it is of an unknown version"),
    };
    require(flags & !(HAS_NAME | HAS_CLIENT_ID) == HAS_WORKER_ID, "it is not a worker's")?;
    reader.skip(if flags & HAS_CLIENT_ID == 0 { 8 } else { 16 })?;
    if flags & HAS_NAME != 0 {
        let bytes = reader.byte()?;
        reader.skip(bytes)?;
    }
    Ok(is_v2)
}

/// UCX ranks lanes and sizes its messages by these.
fn attributes(reader: &mut Reader, is_v2: bool) -> Result<(), Flaw> {
    const CARRIES_MESSAGES: u16 = 2;

    if is_v2 {
        reader.skip(4)?;
        let (segment, flags) = (reader.array()?, u16::from_ne_bytes(reader.array()?));
        let has_room = segment != [0; 2] || flags & CARRIES_MESSAGES == 0;
        return require(has_room, "a lane for messages has no room for one");
    }
    let mut number = || reader.array().map(f32::from_ne_bytes);
    let (overhead, bandwidth, latency) = (number()?, number()?, number()?);
    let is_cost = |cost: &f32| cost.is_finite() && *cost >= 0.0;
    let are_costs = [overhead, bandwidth, latency].iter().all(is_cost) && bandwidth > 0.0;
    require(are_costs, "a lane's speed or latency is impossible")?;
    reader.skip(4)
}

/// UCX hands a lane a null pointer for an address that is empty.
pub(super) fn check_address(address: &[u8], own: &[Lane]) -> Result<(), Flaw> {
    let lacks_what_ours_has = |theirs: &Lane| {
        own.iter().filter(|ours| ours.name_checksum == theirs.name_checksum).any(|ours| {
            (ours.has_device_address && !theirs.has_device_address)
                || (ours.has_interface_address && !theirs.has_interface_address)
        })
    };
    require(!lanes(address)?.iter().any(lacks_what_ours_has), "a lane has no address")
}

/// A key has a map of memory domains, the kind of memory, and a part for each of those domains.
pub(super) fn check_key(key: &[u8], place: Place) -> Result<(), Flaw> {
    const HOST: u8 = 0;
    const CUDA: u8 = 1;
    const CUDA_MANAGED: u8 = 2;

    let mut reader = Reader(key);
    let domains = u64::from_ne_bytes(reader.array()?).count_ones();
    let kinds: &[u8] = if place == Place::Host { &[HOST] } else { &[CUDA, CUDA_MANAGED] };
    require(kinds.contains(&reader.byte()?), "it is for another kind of memory than its region")?;
    for _ in 0..domains {
        let bytes = reader.byte()?;
        reader.skip(bytes)?;
    }
    require(reader.0.len() <= LONGEST_KEY_TAIL, "it goes on after its last part")
}

/// Makes whatever UCX reads past the end harmless.
pub(super) fn pad(bytes: &mut Vec<u8>) {
    bytes.resize(bytes.len() + PADDING_BYTES, NO_DEVICE);
}

#[cfg(test)]
mod tests {
    use base64::prelude::*;

    use super::*;

    /// What those releases packed: an address with five lanes, and a key for host memory.
    fn real() -> [[Vec<u8>; 2]; 3] {
        let recordings = [
            include_str!("../../tests/addresses/1.18.txt"),
            include_str!("../../tests/addresses/1.20-v2-named.txt"),
            include_str!("../../tests/addresses/1.23.txt"),
        ];
        recordings.map(|text| {
            [0, 1].map(|line| BASE64_STANDARD.decode(text.lines().nth(line).unwrap()).unwrap())
        })
    }

    #[test]
    fn each_release_takes_what_each_other_packs_but_no_part_of_it() {
        for [own, _] in real() {
            let own = lanes(&own).unwrap();
            assert_eq!(own.len(), 5);
            for [address, key] in real() {
                assert_eq!(check_address(&address, &own), Ok(()));
                assert_eq!(check_key(&key, Place::Host), Ok(()));
                assert!((0..address.len()).all(|len| lanes(&address[..len]).is_err()));
                assert!((0..10).all(|len| check_key(&key[..len], Place::Host).is_err()));
            }
        }
    }

    #[test]
    fn a_field_that_ucx_would_trip_over_is_named() {
        let [_, [v2, _], [v1, _]] = real();
        let own = lanes(&v1).unwrap();
        let one_more_lane =
            v1[11..38].iter().enumerate().map(|(at, &it)| if at == 18 { 8 } else { it });
        let cases = [
            (&v1, 0..1, vec![0xa0], "not a worker's"),
            (&v1, 10..11, vec![0x40, 0], "no path"),
            (&v1, 13..17, f32::NAN.to_ne_bytes().into(), "impossible"),
            (&v1, 17..21, vec![0; 4], "impossible"),
            (&v1, 21..25, (-1_f32).to_ne_bytes().into(), "impossible"),
            (&v1, 29..30, vec![0xc8], "an endpoint's"),
            (&v1, 29..38, vec![0x80], "has no address"),
            (&v1, 39..54, vec![0], "has no address"),
            (&v1, 11..11, Vec::from_iter(one_more_lane).repeat(124), "more lanes"),
            (&v1, 9..9, [0x80, 0].repeat(123), "more devices"),
            (&v1, 9..v1.len(), vec![0x80, 0x80], "no lane"),
            (&v2, 18..19, vec![64], "memory domain"),
            (&v2, 18..19, vec![0x7f, 200], "memory domain"),
            (&v2, 26..28, vec![0, 0], "no room for one"),
        ];
        for (real, range, bytes, expected) in cases {
            let forged = [&real[..range.start], &bytes, &real[range.end..]].concat();
            let outcome = check_address(&forged, &own);
            assert!(outcome.is_err_and(|flaw| flaw.contains(expected)), "{range:?}: {outcome:?}");
        }
    }

    #[test]
    fn a_key_must_be_for_its_regions_memory_and_of_a_possible_length() {
        let [.., [_, mut key]] = real();
        assert!(check_key(&key, Place::Device).unwrap_err().contains("another kind"));
        key[8] = 1;
        assert_eq!(check_key(&key, Place::Device), Ok(()));
        key.resize(1024, 0);
        assert!(check_key(&key, Place::Device).unwrap_err().contains("goes on"));
    }
}
