//! Which transport a consumer tries next, to reach one producer rank.

use std::time::{Duration, Instant};

use crate::transport::TransportError;

/// A transport that broke is passed over for this long, doubling while it keeps breaking.
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(300);

/// Transports are known by their place in the order of preference. `C` is a connection.
pub(crate) struct Route<C> {
    choices: Vec<Choice<C>>,
    allow_fallback: bool,
}

struct Choice<C> {
    /// It may be passed over even where fallbacks are forbidden.
    is_optional: bool,
    connection: Option<C>,
    trouble: Option<Trouble>,
}

/// Lasts until the transport has delivered again.
struct Trouble {
    error: TransportError,
    since: Instant,
    rest: Duration,
    is_reported: bool,
    /// Whether it is being tried again in the background.
    is_probed: bool,
}

/// What one read has tried.
#[derive(Debug, Default)]
pub(crate) struct Attempts {
    tried: Vec<usize>,
    stale: Option<usize>,
}

impl Attempts {
    /// A firewall may have dropped the connection while it was idle, so it gets one more try when
    /// nothing else is left. A new connection has no past, so this happens once.
    pub fn found_stale(&mut self, choice: usize) {
        self.stale = Some(choice);
    }
}

impl<C> Route<C> {
    pub fn new(are_optional: impl IntoIterator<Item = bool>, allow_fallback: bool) -> Self {
        let choice = |is_optional| Choice { is_optional, connection: None, trouble: None };
        Self { choices: are_optional.into_iter().map(choice).collect(), allow_fallback }
    }

    /// The best choice that is left. Resting ones come last, so that a pair of engines with only
    /// one transport never waits out a rest.
    pub fn next(&self, now: Instant, attempts: &mut Attempts) -> Option<usize> {
        let untried = self.candidates().filter(|choice| !attempts.tried.contains(choice));
        let best = untried.min_by_key(|choice| self.choices[*choice].is_resting(now));
        attempts.tried.extend(best);
        best.or_else(|| attempts.stale.take())
    }

    /// The choices that apply. Without fallbacks, they end with the first that is not optional.
    fn candidates(&self) -> impl Iterator<Item = usize> {
        let mut may_go_on = true;
        let applying = self.choices.iter().enumerate().filter(|(_, choice)| choice.applies());
        applying.map_while(move |(index, choice)| {
            let may_be_passed_over = self.allow_fallback || choice.is_optional;
            std::mem::replace(&mut may_go_on, may_be_passed_over).then_some(index)
        })
    }

    /// The better choices to connect in the background, so that no pull waits to learn whether
    /// they are back while a fallback works.
    pub fn begin_probes(&mut self, now: Instant) -> Vec<usize> {
        let working = self.choices.iter().position(|choice| choice.connection.is_some());
        let begin = |(index, choice): (usize, &mut Choice<C>)| {
            choice.trouble.as_mut().filter(|trouble| trouble.is_rested(now))?.is_probed = true;
            Some(index)
        };
        self.choices[..working.unwrap_or(0)].iter_mut().enumerate().filter_map(begin).collect()
    }

    pub fn connection(&self, choice: usize) -> Option<&C> {
        self.choices[choice].connection.as_ref()
    }

    pub fn has_failed_after(&self, choice: usize, time: Instant) -> bool {
        self.choices[choice].trouble.as_ref().is_some_and(|trouble| trouble.since > time)
    }

    pub fn connected(&mut self, choice: usize, connection: C) {
        self.choices[choice].connection = Some(connection);
    }

    /// The choice did not connect, or its present connection broke. Returns that connection.
    pub fn failed(&mut self, now: Instant, choice: usize, error: TransportError) -> Option<C> {
        let Choice { connection, trouble, .. } = &mut self.choices[choice];
        let rest = trouble.as_ref().map_or(FIRST_REST, |it| LONGEST_REST.min(it.rest * 2));
        let is_reported = trouble.as_ref().is_some_and(|before| before.is_reported);
        *trouble = Some(Trouble { error, since: now, rest, is_reported, is_probed: false });
        connection.take()
    }

    /// Returns the fallbacks that are yet to be reported. Only now are the choices before this one
    /// known to be at fault, and not the peer.
    pub fn delivered(&mut self, choice: usize) -> Vec<(usize, TransportError)> {
        let Choice { connection, trouble, .. } = &mut self.choices[choice];
        trouble.take_if(|_| connection.is_some());
        let report = |(index, choice): (usize, &mut Choice<C>)| {
            let trouble = choice.trouble.as_mut().filter(|it| it.applies() && !it.is_reported)?;
            trouble.is_reported = true;
            Some((index, trouble.error.clone()))
        };
        self.choices[..choice].iter_mut().enumerate().filter_map(report).collect()
    }

    pub fn troubles(&self) -> impl Iterator<Item = (usize, &TransportError)> {
        let choices = self.choices.iter().enumerate();
        choices.filter_map(|(index, choice)| Some((index, &choice.trouble.as_ref()?.error)))
    }
}

impl<C> Choice<C> {
    fn applies(&self) -> bool {
        self.trouble.as_ref().is_none_or(Trouble::applies)
    }

    fn is_resting(&self, now: Instant) -> bool {
        self.connection.is_none() && self.trouble.as_ref().is_some_and(|it| !it.is_rested(now))
    }
}

impl Trouble {
    fn is_rested(&self, now: Instant) -> bool {
        self.applies() && !self.is_probed && now >= self.since + self.rest
    }

    fn applies(&self) -> bool {
        !matches!(self.error, TransportError::NotApplicable(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(route: &Route<()>, now: Instant) -> Vec<usize> {
        let mut attempts = Attempts::default();
        std::iter::from_fn(|| route.next(now, &mut attempts)).collect()
    }

    #[test]
    fn a_transport_that_keeps_failing_rests_ever_longer_and_is_reported_once() {
        let (mut route, mut now) = (Route::new([false; 2], true), Instant::now());
        route.connected(1, ());
        for (round, seconds) in [1, 2, 4].into_iter().enumerate() {
            route.failed(now, 0, TransportError::failed("broken"));
            assert_eq!(route.delivered(1).len(), usize::from(round == 0));
            now += Duration::from_secs(seconds);
            assert_eq!(order(&route, now - Duration::from_millis(1)), [1, 0]);
            assert_eq!((route.begin_probes(now), route.begin_probes(now)), (vec![0], vec![]));
        }
        route.connected(0, ());
        assert_eq!((route.delivered(0), order(&route, now)), (vec![], vec![0, 1]));
        assert_eq!(route.troubles().count(), 0);
    }

    #[test]
    fn a_better_transport_comes_first_again_once_it_has_rested_or_reconnected() {
        let (mut route, now) = (Route::new([false; 2], true), Instant::now());
        route.connected(1, ());
        route.failed(now, 0, TransportError::failed("broken"));
        assert_eq!((order(&route, now), order(&route, now + FIRST_REST)), (vec![1, 0], vec![0, 1]));
        route.connected(0, ());
        assert_eq!(order(&route, now), [0, 1]);
    }

    #[test]
    fn a_broken_connection_is_given_up_and_a_stale_one_is_tried_once_more_at_the_end() {
        let (mut route, now) = (Route::new([false; 2], true), Instant::now());
        let (mut attempts, error) = (Attempts::default(), TransportError::failed("broken"));
        route.connected(0, 'a');
        assert_eq!((route.next(now, &mut attempts), route.connection(0)), (Some(0), Some(&'a')));
        assert_eq!((route.failed(now, 0, error.clone()), route.connection(0)), (Some('a'), None));
        assert_eq!(Vec::from_iter(route.troubles()), [(0, &error)]);
        let before = now - Duration::from_millis(1);
        assert_eq!([before, now].map(|time| route.has_failed_after(0, time)), [true, false]);
        attempts.found_stale(0);
        assert_eq!([(); 3].map(|()| route.next(now, &mut attempts)), [Some(1), Some(0), None]);
    }

    #[test]
    fn without_fallbacks_only_optional_and_inapplicable_transports_are_passed_over() {
        let (mut route, now) = (Route::new([true, false, false, false], false), Instant::now());
        assert_eq!(order(&route, now), [0, 1]);
        route.failed(now, 1, TransportError::not_applicable("elsewhere"));
        assert_eq!((order(&route, now), route.delivered(2)), (vec![0, 2], vec![]));
    }
}
