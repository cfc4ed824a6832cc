//! The module and the test peer at the two ends of a link.

use super::link::{Event, Link};
use super::message::{Message, DATA};
use super::session::Session;
use super::{iwarp, roce};
use crate::fixture::{provider, Provider};
use crate::testbed::fabric::{port_of, Fabric, Host};
use crate::testbed::flow::{bytes, verify};
use crate::testbed::ledger::Ledger;
use socket2::Socket;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::thread;

/// The port that the peer listens on.
const PORT: u16 = 5001;

enum Port {
    Roce(roce::Port),
    Iwarp(TcpListener),
}

/// The module is on the near host, and the peer on the far one.
pub struct Rig {
    pub fabric: Fabric,
    port: Port,
}

impl Rig {
    pub fn open() -> Rig {
        // A soft-RoCE device on the peer's host would own its UDP port.
        let fabric = match provider() {
            Provider::Rxe => Fabric::without_devices(),
            Provider::Siw => Fabric::standing(),
        };
        let Fabric { near, far } = &fabric;
        if !near.has_device() {
            near.add_device();
        }
        let port = far.run(|| match provider() {
            Provider::Rxe => Port::Roce(roce::Port::open(far.address, near.address)),
            Provider::Siw => Port::Iwarp(TcpListener::bind((far.address, PORT)).unwrap()),
        });
        Rig { fabric, port }
    }

    /// Runs a test, which must close what it opens and leave nothing behind.
    pub fn test(body: impl FnOnce(&Rig, &Ledger)) {
        let rig = Rig::open();
        let ledger = Ledger::open([rig.host()]);
        body(&rig, &ledger);
        ledger.settle();
    }

    /// The module's host.
    pub fn host(&self) -> &Host {
        &self.fabric.near
    }

    /// OFED's Hello, with the right addresses.
    pub fn hello(&self) -> Message {
        Message::hello(self.fabric.far.address, self.host().address)
    }

    /// Sends a connection request, and no more. `None` if TCP refuses to carry it.
    pub fn try_request(&self, port: u16, hello: &Message) -> Option<Link> {
        Some(match &self.port {
            Port::Roce(roce) => roce.connect(port, &hello.0),
            Port::Iwarp(_) => iwarp::connect(self.tcp(port).ok()?, &hello.0),
        })
    }

    pub fn request(&self, listener: &Socket, hello: &Message) -> Link {
        self.try_request(port_of(listener), hello).expect("nothing listens")
    }

    /// A TCP connection from the peer's host, such as iWARP starts with.
    pub fn tcp(&self, port: u16) -> io::Result<TcpStream> {
        self.fabric.far.run(|| TcpStream::connect((self.host().address, port)))
    }

    #[track_caller]
    pub fn establish(&self, listener: &Socket, hello: &Message) -> Session {
        self.try_establish(listener, hello).expect("the module rejected a good Hello")
    }

    /// The peer's side of a whole handshake, or `None` if the module rejects it.
    pub fn try_establish(&self, listener: &Socket, hello: &Message) -> Option<Session> {
        let accepted = self.host().count("accepts");
        let mut link = self.request(listener, hello);
        let ack = Message(link.greeting()?);
        link.wire.confirm();
        let mut session = Session::new(link, &ack);
        session.solicits = hello.is_marked();
        if provider() == Provider::Siw {
            // Over iWARP the connecting side speaks first. Soft-iWARP overlooks a message that
            // comes just as it accepts, until more follows.
            session.send(DATA, &[]);
            crate::fixture::eventually("the first message to be seen", || {
                session.link.wire.write(0, 0, &[]);
                self.host().count("accepts") > accepted
            });
        }
        Some(session)
    }

    /// A connection that the peer made as OFED would: the peer's end and the module's.
    #[track_caller]
    pub fn inbound(&self, listener: &Socket) -> (Session, Socket) {
        (self.establish(listener, &self.hello()), listener.accept().unwrap().0)
    }

    /// The same, but the peer carries the marker, so the module will advertise its buffers.
    #[track_caller]
    pub fn marked(&self, listener: &Socket) -> (Session, Socket) {
        (self.establish(listener, &self.hello().marked()), listener.accept().unwrap().0)
    }

    /// Has the module connect, and gives `answer` the peer's link and the module's Hello.
    pub fn dial<T>(&self, answer: impl FnOnce(Link, Message) -> T) -> (T, io::Result<Socket>) {
        let Fabric { near, far } = &self.fabric;
        thread::scope(|scope| {
            let client = scope.spawn(|| near.connect(&far.port(PORT)));
            let mut link = match &self.port {
                Port::Roce(roce) => roce.accept(),
                Port::Iwarp(listener) => iwarp::accept(listener.accept().unwrap().0),
            };
            let hello = Message(link.greeting().expect("no Hello"));
            (answer(link, hello), client.join().unwrap())
        })
    }

    /// A connection that the module made, and the peer accepted as OFED would.
    pub fn outbound(&self) -> (Session, Socket) {
        let (session, socket) = self.dial(|mut link, hello| {
            link.wire.reply(&Message::hello_ack().0);
            assert_eq!(link.event(), Event::Confirmed);
            Session::new(link, &hello)
        });
        (session, socket.unwrap())
    }
}

/// Sends a few bytes each way, to show that a connection works.
#[track_caller]
pub fn ping(session: &mut Session, mut socket: &Socket) {
    let mut buffer = [0; 100];
    session.send_data(bytes(0, buffer.len()));
    socket.read_exact(&mut buffer).unwrap();
    assert_eq!(socket.send(&buffer).unwrap(), buffer.len());
    verify(0, &session.receive_data(buffer.len()));
}
