//! Guards a SQL database with a lock. A lease cannot stop a paused process from writing there,
//! so each write carries the fence, and the database refuses one from a stale holder.

mod common;

use std::error::Error;
use std::time::Duration;

use datastore_lock::{Fence, Guard};
use rusqlite::Connection;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> Result<()> {
    let client = common::connect().await?;
    let db = Connection::open_in_memory()?;
    db.execute_batch(
        "CREATE TABLE account (balance INTEGER, fence INTEGER); INSERT INTO account VALUES (100, 0)",
    )?;
    let mutex = client.mutex("examples/account");

    let stale = mutex.clone().fixed_lease(Duration::from_secs(1)).lock().await?;
    let stale_balance = read(&db, stale.fence())?;
    println!("A (fence {}) reads {stale_balance}, and stalls past its lease.", stale.fence());

    let deposit = async |guard: &Guard| {
        let balance = read(&db, guard.fence())? + 50;
        write(&db, guard.fence(), balance)?;
        println!("B (fence {}) takes over and writes {balance}.", guard.fence());
        Result::Ok(balance)
    };
    let balance = mutex.run(deposit).await?;

    let refusal = write(&db, stale.fence(), stale_balance + 10).expect_err("the fence must refuse this");
    println!("A wakes up and writes {}: {refusal}.", stale_balance + 10);
    assert_eq!(db.query_row("SELECT balance FROM account", [], |row| row.get::<_, i64>(0))?, balance);
    println!("The balance is {balance}.");
    client.shutdown().await;
    Ok(())
}

/// Reading raises the fence too. Otherwise a stale write could slip in between B's read and write.
fn read(db: &Connection, fence: Fence) -> Result<i64> {
    let sql = "UPDATE account SET fence = ?1 WHERE fence <= ?1 RETURNING balance";
    Ok(db.query_row(sql, [i64::try_from(fence.get())?], |row| row.get(0))?)
}

fn write(db: &Connection, fence: Fence, balance: i64) -> Result<()> {
    let sql = "UPDATE account SET fence = ?1, balance = ?2 WHERE fence <= ?1";
    match db.execute(sql, [i64::try_from(fence.get())?, balance])? {
        0 => Err(format!("refused, fence {fence} is stale").into()),
        _ => Ok(()),
    }
}
