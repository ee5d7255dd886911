//! Comparing a node's counters in 1C with the warehouse's record, and recording the changes that were lost.

use sqlx::{Connection, PgConnection};

use super::first_read::{self, FirstRead};
use super::position::{Position, locate};
use crate::error::Result;
use crate::postgres::Database;
use crate::sources::onec::base::Base;
use crate::sources::onec::metadata::Metadata;
use crate::sources::onec::nodes::Node;
use crate::sources::onec::selection;
use crate::sources::onec::state::doubts::{self, Doubt, Doubted};
use crate::sources::onec::state::nodes::NodeRecord;
use crate::warehouse::signals;

pub struct Counters {
    position: Position,
    received_no: i64,
    stored_no: i64,
    first_read: Option<FirstRead>,
}

impl Counters {
    /// Changes nothing.
    pub async fn read(
        db: &Database,
        conn: &mut PgConnection,
        base: &Base,
        record: &NodeRecord,
        node: &Node,
    ) -> Result<Self> {
        let recorded = record.counters(conn).await?;
        let first_read = match recorded {
            Some(_) => None,
            None => Some(first_read::inspect(db, conn, true, base.address(), &record.plan, node).await?),
        };
        let (position, received_no) = (locate(recorded, node.received_no, node.sent_no), node.received_no);
        Ok(Self {
            position,
            received_no,
            stored_no: recorded.map_or(0, |recorded| recorded.stored_no),
            first_read,
        })
    }

    /// Brings the record in step with 1C. A lost package can hold the first change of any object, and OData does
    /// not say which objects a plan has. So all objects of `may_be_new` are then in doubt too.
    pub async fn settle(
        self,
        conn: &mut PgConnection,
        record: &NodeRecord,
        may_be_new: Option<&Metadata>,
    ) -> Result<Position> {
        let Self { position, received_no, stored_no, first_read } = self;
        let lost = match position {
            Position::InSync | Position::Stored(_) => return Ok(position),
            Position::Unrecorded if first_read == Some(FirstRead::ReplacesNode) => Some((
                "the warehouse has moved to a new node, which lacks the last changes of the old one",
                may_be_new,
            )),
            Position::Unrecorded => None,
            Position::WentBack => {
                Some(("the node's counters went back: 1C was probably restored from a backup", None))
            }
            Position::RanAhead => {
                Some(("the node has another reader, or the warehouse was restored from a backup", may_be_new))
            }
        };
        let mut tx = conn.begin().await?;
        record.set_received(&mut tx, received_no).await?;
        if let Some((reason, metadata)) = lost {
            let unmet = metadata.map(selection::all).unwrap_or_default();
            let queued =
                doubts::record(&mut tx, Doubted::StoredAnd(&unmet), Doubt::LostChanges(reason)).await?;
            tracing::error!(
                "the node's ReceivedNo is {received_no} after package {stored_no} was stored; {reason}. Queued full loads of {queued} objects."
            );
        }
        if first_read == Some(FirstRead::WasReadElsewhere) {
            record.set_taken(&mut tx).await?;
            tracing::warn!(
                "this empty warehouse takes a node that something else has read up to package {received_no}. If another \
                 warehouse still reads it, stop this process: each loses the packages of the other. Otherwise run `pritok accept`"
            );
        }
        if position == Position::RanAhead {
            signals::request_rebuild_of_outputs(&mut tx).await?;
        }
        tx.commit().await?;
        Ok(position)
    }
}
