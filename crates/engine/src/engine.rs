//! The callers' side of the scheduler's thread.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use redlite_backend::{Backend, KvType, Picture, Plan, Progress, Reading};
use redlite_model::Model;

use crate::backends::own_bytes;
use crate::forward::Trunk;
use crate::inbox::{Command, Job, Shared};
use crate::integrity::Integrity;
use crate::loan::Lender;
use crate::mtp::Head;
use crate::periodic::Periodic;
use crate::pressure::{Gauge, Watcher};
use crate::scheduler::Scheduler;
use crate::state::{Disk, Share, StateStore, model_key, tower_key};
use crate::vision::{Optics, Vision};
use crate::{Error, ExpertMap, Generation, Request, Resources, Result, Scheduling, Stats, load_backend};
use crate::{Loan, MemoryUse, Sight, Speculation, host, picture};

/// How long [`Engine::expert_map`] waits for a step to end.
const MAP_WAIT: Duration = Duration::from_millis(200);
/// How long [`Engine::borrow`] waits for a layer to end.
const LOAN_WAIT: Duration = Duration::from_secs(2);

/// A loaded model that answers requests. Share it between threads by reference or in an `Arc`.
///
/// Dropping it ends unfinished requests with [`Error::Stopped`], and waits for state to be written out.
pub struct Engine {
    commands: flume::Sender<Command>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    plan: Plan,
    vocab: usize,
    has_mtp: bool,
    sight: Result<Sight>,
    lender: Arc<Lender>,
    /// The most requests that may be running and waiting together.
    places: usize,
    watch: Watch,
}

/// What follows the host's memory and the model's files. An engine without a real model has none of it.
#[derive(Default)]
struct Watch {
    gauge: Arc<Gauge>,
    integrity: Option<Arc<Integrity>>,
    _threads: Vec<Periodic>,
}

impl Engine {
    /// Chooses a backend, loads the model's dense weights into it, and starts the scheduler.
    pub fn load(model: &Model, resources: &Resources, scheduling: &Scheduling, progress: Progress) -> Result<Self> {
        let open = |dir| Disk::open(dir, model_key(model, KvType::new(resources.exact, resources.kv8)));
        let disk = scheduling.state_dir.as_ref().map(open).transpose()?;
        let buffers = if disk.is_some() { Disk::buffer_bytes(model) } else { 0 };
        let resources = Resources { reserved: resources.reserved + buffers, ..resources.clone() };
        let budget = host::budget(resources.memory)?;
        let (backend, integrity) = std::thread::scope(|scope| {
            let integrity = scope.spawn(|| Integrity::new(model.file.clone(), budget));
            (load_backend(model, &resources, scheduling.parallel.max(1), progress), integrity.join())
        });
        let (backend, head): (Box<dyn Backend>, _) = (backend?, Head::read(model)?);
        let integrity = Arc::new(integrity.map_err(|_| Error::Stopped)??);
        integrity.check()?;

        let (shared, gauge) = (Arc::<Shared>::default(), Arc::<Gauge>::default());
        let mut watcher = Watcher::new(Box::new(host::read), backend.valve(), gauge.clone(), Instant::now());
        watcher.tick(Instant::now());
        let plan = backend.plan().clone();
        let planned =
            plan.host.budget.saturating_sub(own_bytes(model, scheduling.parallel.max(1)) + resources.reserved);
        let lender = Lender::new(planned.saturating_sub(plan.host.dense + plan.host.scratch) / 2);
        let share = Share::new(gauge.clone(), backend.as_ref()).lending(lender.clone(), planned);
        let seen = shared.clone();
        let is_idle = move || matches!(*seen.stats(), Stats { running: 0, waiting: 0, .. });
        let threads =
            [Periodic::spawn(move || watcher.tick(Instant::now())), Periodic::spawn(integrity.clone().tend(is_idle))];
        let watch = Watch { gauge, integrity: Some(integrity.clone()), _threads: threads.into() };
        let optics = optics(model, &plan, &lender);
        let store = move || StateStore::new(backend, disk).watching(share, Some(integrity));
        let mut engine = Self::spawn((Trunk::from(model), head, optics), (plan, store), scheduling, (shared, lender));
        engine.watch = watch;
        Ok(engine)
    }

    #[cfg(feature = "scripted")]
    pub(crate) fn start(
        trunk: Trunk,
        head: Option<Head>,
        optics: Result<Optics>,
        backend: Box<dyn Backend>,
        disk: Option<Disk>,
        scheduling: &Scheduling,
    ) -> Self {
        let lender = Lender::new(backend.plan().host.budget);
        Self::spawn(
            (trunk, head, optics),
            (backend.plan().clone(), || StateStore::new(backend, disk)),
            scheduling,
            (Arc::default(), lender),
        )
    }

    /// The store is made on the scheduler's thread, which it cannot leave.
    fn spawn(
        (trunk, head, optics): (Trunk, Option<Head>, Result<Optics>),
        (plan, store): (Plan, impl FnOnce() -> StateStore + Send + 'static),
        scheduling: &Scheduling,
        (shared, lender): (Arc<Shared>, Arc<Lender>),
    ) -> Self {
        let (commands, inbox) = flume::unbounded();
        let (vocab, settings, seen, has_mtp) = (plan.shape.vocab, scheduling.clone(), shared.clone(), head.is_some());
        let (sight, own_lender) = (optics.as_ref().map(|optics| optics.sight).map_err(Clone::clone), lender.clone());
        let vision = move || optics.ok().map(|optics| Vision::new(optics, own_lender));
        let run = move || Scheduler::new(trunk, head, vision(), store(), &settings, (seen, inbox)).run();
        let thread = Some(std::thread::spawn(run));
        let places = scheduling.parallel.max(1).saturating_add(scheduling.queue);
        Self { commands, shared, thread, plan, vocab, has_mtp, sight, lender, places, watch: Watch::default() }
    }

    /// Checks a request and queues it. It never blocks.
    pub fn submit(&self, request: Request) -> Result<Generation> {
        Ok(self.submit_all(vec![request])?.remove(0))
    }

    /// Queues all of these requests at once, or none of them.
    pub fn submit_all(&self, requests: Vec<Request>) -> Result<Vec<Generation>> {
        requests.iter().try_for_each(|request| request.check(self.vocab, self.context()))?;
        requests.iter().try_for_each(|request| picture::check(&request.pictures, request.prompt.len(), &self.sight))?;
        if !self.has_mtp && requests.iter().any(|request| request.speculation == Speculation::Mtp) {
            return Err(Error::NoMtp);
        }
        let mut stats = self.shared.stats();
        if stats.running + stats.waiting + requests.len() > self.places {
            stats.refused += 1;
            return Err(Error::Busy { waiting: stats.waiting });
        }
        stats.waiting += requests.len();
        drop(stats);
        let connect = |request| {
            let (events, receiver) = flume::unbounded();
            (Job { request, events, submitted: Instant::now() }, Generation::new(receiver))
        };
        let (jobs, generations) = requests.into_iter().map(connect).unzip();
        self.send(Command::Submit(jobs)).map(|()| generations)
    }

    /// The backend, and where its memory goes.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Tokens in one conversation, prompt and answer together.
    pub fn context(&self) -> usize {
        self.plan.capacity.context
    }

    /// The sizes at which the model sees pictures, or why it sees none.
    pub fn sight(&self) -> Result<Sight> {
        self.sight.clone()
    }

    /// Has the expert cache give up host memory for as long as the loan lives, so that the caller can hold pictures
    /// within the budget. It waits up to two seconds for a layer to end.
    pub fn borrow(&self, bytes: u64) -> Result<Loan> {
        let (loan, made_room) = self.lend(bytes)?;
        made_room.recv_timeout(LOAN_WAIT).ok();
        Ok(loan)
    }

    /// The same, without waiting.
    pub fn borrow_ahead(&self, bytes: u64) -> Result<Loan> {
        Ok(self.lend(bytes)?.0)
    }

    fn lend(&self, bytes: u64) -> Result<(Loan, flume::Receiver<()>)> {
        let (before, (done, wait)) = (self.lender.lent(), flume::bounded(1));
        let loan = self.lender.lend(bytes)?;
        if self.lender.lent() > before {
            self.send(Command::MakeRoom(done))?;
        }
        Ok((loan, wait))
    }

    /// Whether the scheduler is still there to take requests.
    pub fn is_running(&self) -> bool {
        !self.commands.is_disconnected()
    }

    /// Why a request would fail now, if any would: the engine has stopped, or the model's file is not as it was loaded.
    /// It never waits for a step.
    pub fn health(&self) -> Result<()> {
        if !self.is_running() {
            return Err(Error::Stopped);
        }
        self.watch.integrity.as_ref().map_or(Ok(()), |integrity| integrity.check().map(drop))
    }

    /// The same, but a file that has been written to is first compared with what was loaded, which may take seconds.
    pub fn await_health(&self) -> Result<()> {
        self.watch.integrity.iter().try_for_each(|integrity| integrity.recover().map(drop))?;
        self.health()
    }

    /// Load and totals, as of the last step. It never blocks for long.
    pub fn stats(&self) -> Stats {
        let levels = *self.watch.gauge.levels();
        let memory = levels.reading.map(|now| MemoryUse {
            held: now.own,
            ceiling: now.ceiling.min(self.plan.host.budget),
            experts: levels.experts,
            scratch: levels.scratch,
        });
        Stats { memory: memory.unwrap_or_default(), ..*self.shared.stats() }
    }

    /// The experts in the cache. It waits up to 200 ms for the step in progress, and else gives the previous map.
    pub fn expert_map(&self) -> ExpertMap {
        let (done, wait) = flume::bounded(1);
        if self.send(Command::MapExperts(done)).is_ok() {
            wait.recv_timeout(MAP_WAIT).ok();
        }
        self.shared.map().clone()
    }

    /// Fills the expert cache's free space, and waits for that. Requests wait too.
    pub fn warm(&self) -> Result<()> {
        let (done, wait) = flume::bounded(1);
        self.send(Command::Warm(done))?;
        wait.recv().map_err(|_| Error::Stopped)?
    }

    fn send(&self, command: Command) -> Result<()> {
        self.commands.send(command).map_err(|_| Error::Stopped)
    }
}

/// Reading a picture may take half of what can be lent. The rest is for its file, and for others' embeddings.
fn optics(model: &Model, plan: &Plan, lender: &Lender) -> Result<Optics> {
    let tower = model.tower.as_ref().ok_or(Error::NoTower)?;
    let bytes_per_token = Reading::host_bytes(tower).div_ceil(tower.most_tokens as u64) + Picture::TOKEN_BYTES as u64;
    let most_tokens = plan.capacity.picture_tokens.min((lender.most() / 2 / bytes_per_token) as usize);
    if most_tokens == 0 {
        return Err(Error::NoRoomForTower);
    }
    Ok(Optics {
        sight: Sight { token_side: tower.token_side(), least_tokens: tower.least_tokens, most_tokens },
        key: tower_key(&tower.file).map_err(|_| Error::TowerChanged { path: tower.file.path().to_owned() })?,
        bytes_per_token,
        file: Some(tower.file.clone()),
    })
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.send(Command::Stop).ok();
        // A panic on that thread has been reported already, and its requests have ended with `Stopped`.
        self.thread.take().map(JoinHandle::join);
    }
}
